"""The emulation and the kernels against the stated arithmetic, and what FP8 refuses."""

import pytest
import torch

from moe_layer import MoEConfig, MoELayer, add_lora, fused_experts
from moe_layer.core import backends
from moe_layer.ops import fp8 as fp8_format
from tests import oracle
from tests.cases import (
    INTERPRETED,
    ON_GPU,
    TORCH,
    assert_close,
    ids_with_group_sizes,
    in_float64,
    make_inputs,
    output_and_gradients,
    poisoned_memory,
)
from tests.ops import fp8_oracle

both_backends = pytest.mark.parametrize("target", [*TORCH, ON_GPU[1]])
VARIANTS = {
    "plain": {"H": 256, "I": 384},
    "llama4": {"H": 384, "I": 128, "K": 1, "pre_mul": True, "transposed": True},
    "relu2": {"H": 128, "I": 384, "activation": "relu2"},
}


def assert_follows_the_arithmetic(target, inputs, dy=None):
    """Rounding to 16 bits on the way moves a few values to the next FP8 number, which is a long way off."""
    dy = torch.randn_like(inputs["x"]) if dy is None else dy
    with poisoned_memory():
        got = output_and_gradients(fused_experts, inputs | {"backend": target.backend, "fp8": True}, dy)
    want = fp8_oracle.results(dy, **inputs)
    assert_close(got, {name: want[name] for name in got}, 1e-12 if target.dtype == torch.float64 else 0.015)
    return got


@both_backends
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(target, variant):
    assert_follows_the_arithmetic(target, make_inputs(target, 300, **VARIANTS[variant]))


@both_backends
def test_zero_rows_outliers_empty_experts_and_unrouted_pairs(target):
    ids = torch.cat([ids_with_group_sizes([0, 1, 64, 0, 200, 65]), torch.full((6, 1), -1)]).view(-1, 2)
    inputs = make_inputs(target, E=6, ids=ids, **VARIANTS["plain"])
    dy = torch.randn_like(inputs["x"]) * 1e-12
    with torch.no_grad():
        inputs["x"][::7], dy[::5], inputs["down_proj"][2] = 0, 0, 0
        inputs["x"][1::7, 3] = 1e3
        inputs["weights"][ids < 0] = torch.nan
    got = assert_follows_the_arithmetic(target, inputs, dy)
    assert not got["y"][::7].any()


@both_backends
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_non_finite_value_shows_in_its_own_token_alone(target, value):
    inputs = make_inputs(target, 300, **VARIANTS["plain"])
    inputs["x"].data[5, 7] = value
    y = fused_experts(**inputs, backend=target.backend, fp8=True)
    assert (~y.isfinite().all(1)).nonzero().flatten().tolist() == [5]


@both_backends
@pytest.mark.parametrize("trained", ["x", "weights", "gate_up_proj"])
def test_frozen_inputs(target, trained):
    inputs = make_inputs(target, 300, **VARIANTS["plain"])
    assert_follows_the_arithmetic(target, {name: t if name == trained else t.detach() for name, t in inputs.items()})


@pytest.mark.parametrize("target", [ON_GPU[1]])
@pytest.mark.parametrize("sizes", [(2048, 768, 16, 8), (4096, 4096, 2, 1)], ids=["qwen3", "deep"])
def test_real_sizes(target, sizes):
    assert_follows_the_arithmetic(target, make_inputs(target, 1024, *sizes))


@both_backends
def test_the_distance_from_exact_arithmetic(target):
    inputs = make_inputs(target, 300, **VARIANTS["plain"])
    dy = torch.randn_like(inputs["x"])
    got = output_and_gradients(fused_experts, inputs | {"backend": target.backend, "fp8": True}, dy)
    want = output_and_gradients(oracle.experts, in_float64(inputs), dy)
    assert all(0.03 < oracle.relative_error(got[name], want[name]) < 0.08 for name in want)


@pytest.mark.parametrize("target", [*INTERPRETED, ON_GPU[1]])
def test_the_kernels_quantise_as_the_twin_does(target):
    from moe_layer.kernels import quantise

    def assert_same(got, want):
        assert torch.equal(got.values.float(), want.values.float())
        assert torch.equal(got.scales, want.scales)

    x = (torch.randn(37, 256) * 10 ** torch.linspace(-30, 30, 37)[:, None]).to(target.device, target.dtype)
    x[3], x[4, :128] = 0, 448
    assert_same(quantise.quantise_rows(x), fp8_format.quantise_rows(x))
    assert torch.equal(quantise.round_rows(x).double(), fp8_oracle.rounded(x.double()))
    weights = torch.randn(2, 256, 384, device=target.device, dtype=target.dtype)
    weights[1, 200, 5] = 100
    for stored in (weights, weights.mT):
        for pair in zip(quantise.quantise_matrices(stored), fp8_format.quantise_matrices(stored), strict=True):
            assert_same(*pair)


def test_quantising_twice_changes_nothing():
    once = fp8_format.round_rows(torch.randn(4000, 128, dtype=torch.bfloat16))
    assert torch.equal(fp8_format.round_rows(once), once)


@both_backends
def test_it_compiles_whole(target):
    inputs = make_inputs(target, 300, **VARIANTS["plain"]) | {"backend": target.backend, "fp8": True}
    dy, compiled = torch.randn_like(inputs["x"]), torch.compile(fused_experts, fullgraph=True, backend="aot_eager")
    assert_close(output_and_gradients(compiled, inputs, dy), output_and_gradients(fused_experts, inputs, dy), 1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"H": 192}, "hidden size must be a multiple of 128 for fp8, got 192"),
        ({"I": 64}, "intermediate size must be a multiple of 128"),
        ({"bias": True}, "with biases"),
        ({"interleaved": True}, "interleaved"),
        ({"backend": "triton"}, "fp8 cannot run on the portable kernels"),
    ],
)
def test_what_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fused_experts(**make_inputs(TORCH[0].values[0], **options), fp8=True)


def test_a_config_and_an_adapter_are_refused_early():
    with pytest.raises(ValueError, match="multiple of 128"):
        MoEConfig(2880, 2880, 4, 2, fp8=True)
    with pytest.raises(ValueError, match="fp8 must be False for experts that get an adapter"):
        add_lora(MoELayer(MoEConfig(128, 128, 4, 2, fp8=True)))


def test_a_card_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(ValueError, match=r"fp8 cannot run on the Hopper kernels: (it needs an H100|Triton is not)"):
        backends.resolve_fp8_backend("auto", torch.device("cuda", 0), torch.bfloat16)


def test_only_a_bool_turns_it_on():
    with pytest.raises(ValueError, match="fp8 must be True or False"):
        fused_experts(**make_inputs(TORCH[0].values[0]), fp8="false")


def test_an_fp8_product_never_falls_back_to_kernels_that_ignore_its_scales():
    pytest.importorskip("triton")
    from moe_layer.kernels.gemm import runner
    from moe_layer.kernels.gemm.plan import Extras, Gemm

    x, scales = torch.empty(4, 130), torch.empty(4, 1)
    with pytest.raises(ValueError, match="FP8"):
        runner.family_for(Gemm("up", "linear", None, x, x[None], None, Extras(a_scales=scales)), "hopper")


@pytest.mark.parametrize("tail", [0, 2], ids=["normal", "heavy-tailed"])
def test_the_errors_that_the_format_was_chosen_by(tail):
    def rounded(values, height, width, dtype):
        blocks = values.view(len(values) // height, height, -1, width)
        scale = 2 ** (blocks.abs().amax((1, 3), keepdim=True) / torch.finfo(dtype).max).log2().ceil()
        return ((blocks / scale).to(dtype).float() * scale).view(values.shape)

    def error(height, width, dtype):
        got = rounded(x, 1, width, dtype) @ rounded(weight, height, width, torch.float8_e4m3fn).T
        return oracle.relative_error(got, x @ weight.T)

    x, weight = torch.randn(512, 2048) * (tail * torch.randn(512, 2048)).exp(), torch.randn(1536, 2048)
    by_block = error(128, 128, torch.float8_e4m3fn)
    assert by_block == pytest.approx(0.037, rel=0.1)  # heavy tails make it the error of a few values
    assert error(1, 2048, torch.float8_e4m3fn) == pytest.approx(by_block, rel=0.01)
    assert error(128, 128, torch.float8_e5m2) == pytest.approx(0.059, rel=0.1)
