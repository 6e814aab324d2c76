"""`add_lora` on one layer, against the float64 oracle on merged weights."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from moe_layer import MoEConfig, MoELayer, Routing, add_lora
from moe_layer.parallel import materialize
from tests import oracle
from tests.cases import Target
from tests.layers import every_layer, make_layer, make_tokens
from tests.lora.adapted import FACTORS, as_if_trained, merge

EXACT = Target("torch", "cpu", torch.float64)
STYLES = {
    "plain": {},
    "llama4": {"pre_mul": True, "transposed": True, "score": "sigmoid", "shared_intermediate_size": 8},
    "gpt-oss": {"activation": "clamped_swiglu", "expert_bias": True, "transposed": True, "interleaved": True},
    "ungated": {"activation": "relu2"},
}
NOTHING_DROPPED = 1e-15  # takes dropout's path


def worst_error(layer, scale):
    """Of the output, and of the gradients of x and the four factors."""
    x = make_tokens(layer, 37)
    leaves, grad = [x, *(getattr(layer.experts.lora, name) for name in FACTORS)], torch.randn_like(x)
    y = layer(x)
    want = oracle.layer(merge(dict(layer.named_parameters()), scale, layer.config.transposed), layer.config, x)
    got, want = ((out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))) for out in (y, want))
    return max(map(oracle.relative_error, got, want))


@pytest.mark.parametrize("dropout", [0, NOTHING_DROPPED])
@pytest.mark.parametrize("rank", [1, 3, 20])
@pytest.mark.parametrize("style", STYLES)
def test_outputs_and_gradients_are_those_of_merged_weights(style, rank, dropout):
    layer = as_if_trained(add_lora(make_layer(EXACT, **STYLES[style]), rank, alpha=5, dropout=dropout))
    assert worst_error(layer, 5 / rank) < 1e-12


@every_layer
@pytest.mark.parametrize(("rank", "dropout"), [(16, 0), (1, 0), (16, NOTHING_DROPPED), (3, NOTHING_DROPPED)])
def test_every_backend_matches_the_oracle(target, rank, dropout):
    layer = as_if_trained(add_lora(make_layer(target), rank, alpha=2 * rank, dropout=dropout))
    assert worst_error(layer, 2) < 2 * target.tolerance


def test_outputs_do_not_change_and_only_the_factors_train():
    layer = make_layer(shared_intermediate_size=8, expert_bias=True)
    x = make_tokens(layer, 20)
    before = layer(x)
    before.sum().backward()
    assert add_lora(layer, rank=4) is layer
    assert torch.equal(layer(x), before)
    layer(x).sum().backward()
    with_grad = [name for name, parameter in layer.named_parameters() if parameter.grad is not None]
    assert with_grad == [f"experts.lora.{name}" for name in FACTORS]
    assert layer.experts.lora.up_b.grad.any()
    assert layer.experts.lora.down_b.grad.any()


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_no_tensor_is_as_large_as_a_weight(dropout):
    layer = add_lora(MoELayer(MoEConfig(128, 128, 8, 2)), 4, dropout=dropout)
    weights, sizes = {parameter.data_ptr() for parameter in layer.parameters()}, []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if isinstance(result, torch.Tensor) and result.data_ptr() not in weights:
                sizes.append(result.numel())
            return result

    with Watch():
        layer(make_tokens(layer, 8)).sum().backward()
    assert 0 < max(sizes) < layer.experts.down_proj.numel() // 2


def test_an_update_below_the_rounding_of_bf16_weights_still_counts():
    layer = add_lora(MoELayer(MoEConfig(16, 16, 4, 2), dtype=torch.bfloat16), 1)
    experts, lora = layer.experts, layer.experts.lora
    assert {parameter.dtype for parameter in lora.parameters()} == {torch.float32}
    with torch.no_grad():
        experts.gate_up_proj.fill_(1)
        experts.down_proj[:] = torch.tensor([1.0, -1.0]).repeat(8)  # the frozen output cancels
        lora.down_a.fill_(1), lora.down_b.fill_(2**-12)
    assert torch.equal(experts.down_proj + (lora.down_b @ lora.down_a).bfloat16(), experts.down_proj)
    assert layer(torch.ones(3, 16, dtype=torch.bfloat16)).all()


def test_dropout_masks_the_adapters_inputs_alone(monkeypatch):
    layer = as_if_trained(add_lora(make_layer(EXACT), 3, alpha=6, dropout=0.25))
    x, ids = make_tokens(layer, 8), torch.arange(16).view(8, 2) // 2  # so that rows are in token order
    masks, dropout = [], torch.nn.functional.dropout

    def recorded(rows, p):
        masks.append(dropout(torch.ones_like(rows), p))
        return rows * masks[-1]

    monkeypatch.setattr(torch.nn.functional, "dropout", recorded)
    y = layer(x, routing=Routing(ids, torch.ones(8, 2, dtype=x.dtype)))
    assert 0.15 < torch.cat(masks).eq(0).double().mean() < 0.35
    experts, lora, want = layer.experts, layer.experts.lora, torch.zeros_like(x)
    for row, e in enumerate(ids.flatten()):
        h = experts.gate_up_proj[e] @ x[e] + 2 * lora.up_b[e] @ lora.up_a[e] @ (x[e] * masks[0][row])
        h = oracle.activation_of(h, "swiglu", 0, False)
        want[e] += experts.down_proj[e] @ h + 2 * lora.down_b[e] @ lora.down_a[e] @ (h * masks[1][row])
    assert oracle.relative_error(y, want) < 1e-12
    assert worst_error(layer.eval(), 2) < 1e-12


def test_recomputation_repeats_the_dropout():
    layer = as_if_trained(add_lora(make_layer(), 3, dropout=0.5))
    x, grads = make_tokens(layer, 20), []
    for run in (layer, lambda x: checkpoint(layer, x, use_reentrant=False)):
        torch.manual_seed(1)
        grads.append(torch.autograd.grad(run(x).sum(), layer.experts.lora.up_a)[0])
    assert torch.equal(*grads)


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_padding_empty_batches_and_autocast(dropout):
    layer = as_if_trained(add_lora(make_layer(**STYLES["llama4"], expert_bias=True), 2, dropout=dropout))
    mask = torch.arange(6) < 4
    x = make_tokens(layer, 6).masked_fill(~mask[:, None], torch.nan)
    with torch.autocast("cpu", torch.bfloat16):
        y, none = layer(x, mask), layer(x[:0])
    (y.sum() + none.sum()).backward()
    assert y.dtype == torch.bfloat16
    assert y[:4].any()
    assert not y[4:].any()
    assert all(p.grad.isfinite().all() and p.grad.any() for p in layer.experts.lora.parameters())


def test_the_initial_values_follow_the_seed_and_not_the_way_of_building():
    def build(seed, device):
        torch.manual_seed(seed)
        layers = nn.Sequential(*(MoELayer(MoEConfig(16, 4, 4, 2), device=device) for _ in range(2)))
        return materialize(add_lora(layers, 8), "cpu").state_dict()

    direct, deferred, other = build(0, "cpu"), build(0, "meta"), build(1, "cpu")
    assert all(torch.equal(direct[key], deferred[key]) for key in direct)
    a = torch.cat([state[f"{layer}.experts.lora.up_a"] for state in (direct, other) for layer in "01"])
    assert len(a.unique(dim=0)) == 16
    assert 0.24 < a.abs().max() <= 0.25


def test_a_copy_compiles_whole():
    layer = as_if_trained(add_lora(make_layer(), 3, alpha=1))
    x = make_tokens(layer, 9)
    compiled = torch.compile(copy.deepcopy(layer), backend="eager", fullgraph=True)
    assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize(
    "settings",
    [{"rank": 0}, {"rank": 2.0}, {"alpha": 0}, {"alpha": torch.nan}, {"dropout": 1}, {"modules": "q_proj"}],
    ids=str,
)
def test_bad_settings_are_named_and_change_nothing(settings):
    layer = make_layer()
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be"):
        add_lora(layer, **settings)
    assert layer.experts.lora is None
    assert all(parameter.requires_grad for parameter in layer.parameters())


def test_a_model_without_experts_or_with_an_adapter_is_refused():
    with pytest.raises(ValueError, match="holds a MoELayer"):
        add_lora(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="already"):
        add_lora(add_lora(make_layer()))
