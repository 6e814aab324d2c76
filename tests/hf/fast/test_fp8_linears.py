"""Dense matrices in FP8, against the stated arithmetic in float64."""

import copy

import pytest
import torch

from moe_layer import hf
from moe_layer.hf.fast import fp8_linears
from moe_layer.ops.fp8_linear import fp8_linear
from tests.cases import assert_close, needs_hopper, output_and_gradients
from tests.hf.architectures import tiny
from tests.hf.fast.test_optimize import packed
from tests.ops.fp8_oracle import rounded
from tests.oracle import relative_error
from tests.step import stand_ins


def by_whole_rows(left, right):
    return rounded(left, width=left.shape[1]) @ rounded(right, width=right.shape[1]).T


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_hopper])])
def test_the_result_and_both_gradients(device, compiles):
    def uneven(rows, columns):
        return (torch.randn(rows, columns) * 2 ** (3 * torch.rand(rows, 1))).to(device, torch.bfloat16)

    x, weight, dy = uneven(37, 528), uneven(272, 528), uneven(37, 272)
    x[3] = 0
    backend = "inductor" if device == "cuda" else "aot_eager"
    run = torch.compile(fp8_linear, backend=backend, fullgraph=True) if compiles else fp8_linear
    got = output_and_gradients(run, {"x": x.clone().requires_grad_(), "weight": weight.clone().requires_grad_()}, dy)
    want = {"y": by_whole_rows(x, weight), "x": by_whole_rows(dy, weight.T), "weight": dy.double().T @ x.double()}
    assert_close(got, want, 4e-3)  # without the rounding to FP8, the first two would be ten times as far


@pytest.mark.parametrize(("recompute", "products"), [("experts", 2), ("most", 3)])
def test_a_model_with_fp8_experts_multiplies_all_but_its_routers_in_fp8(recompute, products, monkeypatch):
    monkeypatch.setattr(fp8_linears, "_NARROWEST", 1)
    monkeypatch.setattr(fp8_linears, "_FEWEST_WEIGHTS", 1)
    monkeypatch.setattr(fp8_linears, "_ALIGNMENT", 1)
    monkeypatch.setattr("moe_layer.step.recompute.SHALLOW_DEPTH", 0)
    stand_ins.without_inductor(monkeypatch.setattr)
    stock = tiny("hunyuan_v1_moe", hidden_size=64, intermediate_size=64).bfloat16().train()
    ours = hf.optimize(hf.swap(copy.deepcopy(stock), fp8=True), recompute, compile=True)
    dense = [name for name, part in stock.model.layers.named_modules() if isinstance(part, torch.nn.Linear)]
    assert any("gate.wg" in name for name in dense)

    inputs = packed()
    ours(**inputs).loss.backward()
    with torch.profiler.profile() as profile:
        (loss := ours(**inputs).loss).backward()
    calls = sum(event.name == "moe_layer::fp8_product" for event in profile.events())
    matrices = sum("gate.wg" not in name for name in dense)
    # Backward needs nothing of a layer's last product, so that one is never repeated.
    assert calls == products * matrices - (products - 2) * len(stock.model.layers)
    assert relative_error(loss, hf.optimize(stock)(**inputs).loss) < 0.02
