import copy
import dataclasses
import io
import math
import warnings

import pytest
import torch
from torch import nn

from moe_layer import MoEConfig, MoELayer, Routing, routing_stats, update_balance, with_aux_loss
from tests import oracle
from tests.cases import needs_interpreter
from tests.layers import (
    CHECKPOINTING,
    CPU,
    LAYER_ON_GPU,
    every_layer,
    make_layer,
    make_tokens,
)
from tests.oracle import relative_error

EXACT = CPU._replace(dtype=torch.float64)
FAMILIES = {
    "qwen": {"renormalize": True, "shared_intermediate_size": 24, "shared_expert_gate": True},
    "deepseek": {
        "score": "sigmoid",
        "selection_bias": True,
        "num_groups": 2,
        "top_groups": 1,
        "renormalize": True,
        "routing_scale": 2.5,
    },
    "llama4": {"K": 1, "score": "sigmoid", "score_before_topk": False, "pre_mul": True, "transposed": True},
    "gpt-oss": {
        "score_before_topk": False,
        "router_bias": True,
        "activation": "clamped_swiglu",
        "activation_limit": 1.0,
        "expert_bias": True,
        "transposed": True,
        "interleaved": True,
    },
}
OPTIONS = [
    {},
    {"score": "sigmoid"},
    {"score_before_topk": False},
    {"renormalize": True},
    {"routing_scale": 3},
    {"pre_mul": True},
    {"pre_mul": True, "expert_bias": True},
    {"num_groups": 4, "top_groups": 1},
    {"router_bias": True},
    {"selection_bias": True},
    {"expert_bias": True},
    {"transposed": True},
    {"interleaved": True, "shared_intermediate_size": 5},
    {"shared_intermediate_size": 5, "shared_expert_gate": True},
    *(
        {"activation": name, "activation_limit": 0.5, "shared_intermediate_size": 5}
        for name in ("geglu", "geglu_tanh", "clamped_swiglu", "relu2", "gelu")
    ),
    *FAMILIES.values(),
]
BALANCED = {"aux_loss_weight": 0.5, "z_loss_weight": 0.1, "bias_update_rate": 0.05}
BUSY = {**BALANCED, "capacity_factor": 1.25, "aux_loss_scope": "sequence", "shared_intermediate_size": 16}


def step(layer, x, *arguments, forward=None):
    """The output, then the gradients of x and of every parameter."""
    y = (forward or layer)(x, *arguments)
    loss = with_aux_loss(y.float().square().sum(), layer)
    return [y.detach(), *torch.autograd.grad(loss, [x, *layer.parameters()], materialize_grads=True)]


def assert_all_close(results, wanted, tolerance):
    errors = [relative_error(got, want) for got, want in zip(results, wanted, strict=True)]
    assert max(errors) <= tolerance, errors


def assert_matches_oracle(layer, tolerance):
    if layer.router.selection_bias is not None:
        layer.router.selection_bias.normal_(std=0.1)
    x = make_tokens(layer, 2, 17)
    wide = {name: t.detach().double().requires_grad_() for name, t in [("x", x), *layer.named_parameters()]}
    y, want = layer(x), oracle.layer(dict(layer.named_buffers()) | wide, layer.config, wide["x"].flatten(0, 1))
    pull = torch.randn_like(y)
    assert (y.shape, y.dtype) == (x.shape, x.dtype)
    results = [y.flatten(0, 1), *torch.autograd.grad(y, [x, *layer.parameters()], pull)]
    wanted = [want, *torch.autograd.grad(want, list(wide.values()), pull.flatten(0, 1).double())]
    assert_all_close(results, wanted, tolerance)


@pytest.mark.parametrize("options", OPTIONS, ids=lambda options: ",".join(f"{k}={v}" for k, v in options.items()))
def test_every_option_matches_the_oracle(options):
    assert_matches_oracle(make_layer(EXACT, **options), 1e-12)


@needs_interpreter
def test_the_router_and_the_experts_kernels_work_together():
    assert_matches_oracle(make_layer(CPU._replace(backend="triton"), **FAMILIES["deepseek"]), 1e-5)


@every_layer
@pytest.mark.parametrize("family", FAMILIES)
def test_families_match_the_oracle(target, family):
    options = FAMILIES[family] | {"activation_limit": 7.0}  # in bf16, a value near the limit may round across it
    # The shared expert is plain torch, which rounds to bf16 after every operator.
    assert_matches_oracle(make_layer(target, **options), 0.01 if target.dtype == torch.bfloat16 else 1e-5)


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4), (0,), (3, 0)], ids=str)
def test_any_leading_shape(shape):
    layer = make_layer(EXACT, **BALANCED, aux_loss_scope="sequence", shared_intermediate_size=3)
    x = make_tokens(layer, *shape)
    y, *gradients = step(layer, x, torch.ones(shape, dtype=torch.bool))
    assert y.shape == x.shape
    assert relative_error(y.view(-1, 16), oracle.layer(layer.state_dict(), layer.config, x.view(-1, 16))) < 1e-12
    assert all(gradient.isfinite().all() for gradient in gradients)


@every_layer
def test_padding_is_never_read_and_comes_back_as_zeros(target):
    layer = make_layer(target, **BALANCED, capacity_factor=1.0, shared_intermediate_size=16)
    x, mask = make_tokens(layer, 64), torch.arange(64, device=target.device) % 8 == 2
    x.data[~mask] = torch.nan
    y, dx, *gradients = step(layer, x, mask)
    assert not y[~mask].any()
    assert not dx[~mask].any()
    assert_all_close([y[mask], dx[mask], *gradients], step(layer, x[mask]), target.tolerance)
    assert not any(result.any() for result in step(layer, x, torch.zeros_like(mask)))


def test_padding_that_is_not_skipped_gets_its_output():
    layer = make_layer(skip_padding=False, shared_intermediate_size=4)
    x = make_tokens(layer, 12)
    assert_all_close(step(layer, x, torch.arange(12) < 5), step(layer, x), 0)


@every_layer
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_token_shows_in_its_own_output_alone(target):
    layer = make_layer(target)
    x, others = make_tokens(layer, 32), torch.arange(32, device=target.device) != 7
    clean = layer(x)
    x.data[7, 0] = torch.nan
    y = layer(x)
    assert y[7].isnan().all()
    assert relative_error(y[others], clean[others]) < target.tolerance


@every_layer
@pytest.mark.parametrize("kind", ["checkpointed", "reentrant"])
def test_checkpointing_changes_no_bit_and_no_count(target, kind):
    first = make_layer(target, **BALANCED, jitter=0.3)
    second, x = copy.deepcopy(first), make_tokens(first, 16)
    for layer, run in ((first, CHECKPOINTING["plain"]), (second, CHECKPOINTING[kind])):
        torch.manual_seed(1)
        with_aux_loss(run(layer, x).float().square().sum(), layer).backward()
    assert_all_close([p.grad for p in second.parameters()], [p.grad for p in first.parameters()], 0)
    torch.testing.assert_close(vars(routing_stats(second)[""]), vars(routing_stats(first)[""]), rtol=0, atol=0)


@pytest.mark.parametrize("parameters", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("inputs", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("target", [pytest.param(CPU, id="torch"), LAYER_ON_GPU])
def test_autocast_with_backward_outside_it(target, parameters, inputs):
    narrow = make_layer(target._replace(dtype=torch.bfloat16), **BALANCED, shared_intermediate_size=16)
    layer, x = copy.deepcopy(narrow).to(parameters), make_tokens(narrow, 32)
    forward = torch.autocast(target.device, torch.bfloat16)(layer.forward)
    results = step(layer, x.detach().to(inputs).requires_grad_(), forward=forward)
    assert [result.dtype for result in results[:3]] == [torch.bfloat16, inputs, parameters]
    assert_all_close(results, step(narrow, x), 6e-3)


@pytest.mark.parametrize("shape", [(12, 2), (3, 4, 2)], ids=str)
def test_a_callers_routing_is_used_as_it_is(shape):
    layer = make_layer(EXACT)
    x, weights = make_tokens(layer, 3, 4), torch.rand(shape, dtype=torch.float64, requires_grad=True)
    ids = torch.randint(-1, 9, shape, dtype=torch.int32)
    y = layer(x, routing=Routing(ids, weights)).view(12, 16)
    want = oracle.experts(x.view(12, 16), *layer.experts.parameters(), ids.view(12, 2), weights.view(12, 2))
    leaves = [x, weights, *layer.experts.parameters()]
    assert_all_close(*([out, *torch.autograd.grad(out.square().sum(), leaves)] for out in (y, want)), 1e-12)


@every_layer
def test_replaying_the_routers_own_ids_changes_nothing(target):
    layer = make_layer(target, **BALANCED)
    x = make_tokens(layer, 2, 8)
    ids = layer.router(x).expert_ids.view(2, 8, 2).int()
    assert_all_close(step(layer, x, None, ids), step(layer, x), 2 * target.tolerance)


def test_the_output_may_be_changed_in_place():
    layer = make_layer()
    x = make_tokens(layer, 2, 4)
    assert_all_close(
        step(layer, x, forward=lambda x: layer(x).add_(x)), step(layer, x, forward=lambda x: layer(x) + x), 0
    )


def saved_and_loaded(layer):
    file = io.BytesIO()
    torch.save(layer, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def from_state_dict(layer):
    fresh = MoELayer(layer.config, device="meta").to_empty(device="cpu")
    fresh.load_state_dict(layer.state_dict())
    return fresh


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, from_state_dict])
def test_a_copy_trains_on_as_the_original_does(duplicate):
    layer = make_layer(**BALANCED, aux_loss_scope="global_batch", shared_intermediate_size=4)
    x = make_tokens(layer, 32)
    step(layer, x)
    update_balance(layer)
    twin = duplicate(layer)
    assert_all_close(step(twin, x), step(layer, x), 0)
    for model in (layer, twin):
        update_balance(model)
        assert routing_stats(model)[""].tokens == 32
    torch.testing.assert_close(twin.state_dict(), layer.state_dict(), rtol=0, atol=0)


def test_names_shapes_and_initial_values():
    options = {"router_bias": True, "expert_bias": True, "selection_bias": True, "shared_expert_gate": True}
    state = MoELayer(MoEConfig(64, 24, 32, 2, shared_intermediate_size=40, init_std=0.5, **options)).state_dict()
    assert {name: list(tensor.shape) for name, tensor in state.items()} == {
        "router.weight": [32, 64],
        "router.bias": [32],
        "router.selection_bias": [32],
        "experts.gate_up_proj": [32, 48, 64],
        "experts.down_proj": [32, 64, 24],
        "experts.gate_up_proj_bias": [32, 48],
        "experts.down_proj_bias": [32, 64],
        "shared_expert.gate_up_proj.weight": [80, 64],
        "shared_expert.down_proj.weight": [64, 40],
        "shared_expert.output_gate.weight": [1, 64],
    }
    for name, tensor in state.items():
        assert tensor.square().mean().sqrt() == pytest.approx(0 if name.endswith("bias") else 0.5, rel=0.3), name
    assert len(state["experts.down_proj"].unique(dim=0)) == 32


@pytest.mark.parametrize(
    ("target", "compiler"),
    [
        pytest.param(CPU, "aot_eager", id="torch"),
        pytest.param(
            CPU._replace(backend="triton"), "aot_eager", id="interpreter", marks=[pytest.mark.slow, needs_interpreter]
        ),
        pytest.param(CPU, "inductor", id="inductor", marks=pytest.mark.slow),
        pytest.param(*LAYER_ON_GPU.values, "inductor", id="gpu", marks=pytest.mark.gpu),
    ],
)
def test_compiles_whole_and_once_for_all_token_counts_and_layers(target, compiler):
    torch._dynamo.reset()
    for number in range(2):
        eager = make_layer(target, **BUSY)
        layer = copy.deepcopy(eager)
        layer.compile(fullgraph=True, backend=compiler)
        for length in (9, 40, 23):
            x, mask = make_tokens(layer, 2, length), torch.rand(2, length, device=target.device) < 0.8
            for tensor in (x, mask):
                torch._dynamo.mark_dynamic(tensor, 1)
            with torch.compiler.set_stance("default" if (number, length) == (0, 9) else "fail_on_recompile"):
                assert_all_close(step(layer, x, mask), step(eager, x, mask), 3 * target.tolerance)
            update_balance(nn.ModuleList([layer, eager]))
            torch.testing.assert_close(vars(routing_stats(layer)[""]), vars(routing_stats(eager)[""]))


@pytest.mark.slow
def test_a_compiled_checkpoint_counts_once_and_keeps_the_auxiliary_gradient():
    torch._dynamo.reset()
    eager = make_layer(**BALANCED)
    layer, x = copy.deepcopy(eager), make_tokens(eager, 16)
    forward = torch.compile(lambda x: CHECKPOINTING["checkpointed"](layer, x), fullgraph=True, backend="aot_eager")
    assert_all_close(step(layer, x, forward=forward), step(eager, x), 1e-5)
    with torch.no_grad():
        forward(x)
    assert routing_stats(layer)[""].tokens == 16


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [BUSY, {**BALANCED, "aux_loss_scope": "global_batch"}], ids=["capacity", "dropless"]
)
def test_never_waits_for_the_device_and_replays_in_a_graph(options):
    (target,) = LAYER_ON_GPU.values
    layer = make_layer(target, **options)
    eager, x = copy.deepcopy(layer), make_tokens(layer, 2, 32)
    mask = torch.ones(2, 32, dtype=torch.bool, device="cuda")
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, x, mask)
        step(eager, x, mask)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(layer, x, mask)

    for _ in range(3):
        fresh = make_tokens(layer, 2, 32)
        x.data.copy_(fresh.detach())
        mask.copy_(torch.rand(2, 32, device="cuda") < 0.8)
        torch.cuda.set_sync_debug_mode("error")
        try:
            graph.replay()
            wanted = step(eager, fresh, mask)
            update_balance(nn.ModuleList([layer, eager]))
            stats = [vars(routing_stats(model)[""]) for model in (layer, eager)]
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_all_close(results, wanted, 1e-3)
        torch.testing.assert_close(*stats)


@pytest.mark.parametrize("options", [{"renormalize": True}, {"score_before_topk": False}], ids=str)
def test_one_expert_with_a_constant_weight_warns(options):
    with pytest.warns(UserWarning, match="no gradient from the task loss") as caught:
        layer = make_layer(EXACT, K=1, **options)
    assert caught[0].filename.endswith("layers.py")
    assert not step(layer, make_tokens(layer, 8))[2].any()


@pytest.mark.parametrize("options", [{}, {"score": "sigmoid", "score_before_topk": False}], ids=str)
def test_one_expert_with_a_live_weight_does_not_warn(options):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer = make_layer(K=1, **options)
    assert step(layer, make_tokens(layer, 8))[2].any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 0}, "hidden_size must be an integer of at least 1, got 0"),
        ({"intermediate_size": 8.0}, "intermediate_size must be an integer"),
        ({"num_experts": "8"}, "num_experts must be an integer"),
        ({"top_k": 0}, "top_k must be an integer of at least 1"),
        ({"top_k": True}, "top_k must be an integer"),
        ({"top_k": 9}, r"top_k must be at most num_experts \(8\), got 9"),
        ({"score": "Softmax"}, "score must be one of 'softmax', 'sigmoid', got 'Softmax'"),
        ({"renormalize": "false"}, "renormalize must be True or False"),
        ({"routing_scale": 0}, "routing_scale must be positive"),
        ({"num_groups": 3}, r"num_groups must be a divisor of num_experts \(8\)"),
        ({"num_groups": 2, "top_groups": 3}, r"top_groups must be at most num_groups \(2\)"),
        ({"num_groups": 2, "top_groups": 0}, "top_groups must be an integer of at least 1"),
        ({"num_groups": 8, "top_groups": 1}, "top_k must be at most the 1 experts"),
        ({"jitter": 1.0}, "jitter must be below 1"),
        ({"capacity_factor": 0.0}, "capacity_factor must be positive"),
        ({"capacity_factor": math.inf}, "capacity_factor must be a finite number"),
        ({"aux_loss_weight": -0.01}, "aux_loss_weight must be a finite number, not negative"),
        ({"z_loss_weight": math.nan}, "z_loss_weight must be a finite number"),
        ({"bias_update_rate": "1e-3"}, "bias_update_rate must be a finite number"),
        ({"aux_loss_scope": "batch"}, "aux_loss_scope must be one of"),
        ({"activation": "silu"}, "activation must be one of"),
        ({"activation": "relu2", "interleaved": True}, "interleaved must be False for relu2"),
        ({"shared_expert_gate": True}, "shared_intermediate_size must be positive"),
        ({"backend": "cuda"}, "backend must be one of"),
    ],
)
def test_a_bad_config_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(MoEConfig(16, 8, 8, 2), **change)


IDS, WEIGHTS = torch.zeros(6, 2, dtype=torch.int64), torch.ones(6, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[0.0] * 16]}, "x must be a tensor"),
        ({"x": torch.ones(())}, r"x must have shape \[16\]"),
        ({"x": torch.ones(2, 3, 15)}, r"x must have shape \[2, 3, 16\], got \[2, 3, 15\]"),
        ({"x": torch.ones(2, 3, 16, dtype=torch.int64)}, "x must have dtype"),
        ({"x": torch.ones(2, 3, 16, dtype=torch.bfloat16)}, "x must have dtype torch.float32"),
        ({"x": torch.ones(2, 3, 16, device="meta")}, "x must be on cpu"),
        ({"mask": torch.ones(2, 3)}, "mask must have dtype torch.bool"),
        ({"mask": torch.ones(6, dtype=torch.bool)}, r"mask must have shape \[2, 3\], got \[6\]"),
        ({"mask": torch.ones(2, 3, dtype=torch.bool, device="meta")}, "mask must be on cpu"),
        ({"routing": (IDS, WEIGHTS)}, "routing must be a"),
        ({"routing": WEIGHTS}, "routing must have dtype"),
        ({"routing": IDS[:, :1]}, r"routing must have shape \[6, 2\]"),
        ({"routing": Routing(IDS[:5], WEIGHTS)}, r"routing.expert_ids must have shape \[6, 2\]"),
        ({"routing": Routing(IDS, WEIGHTS.view(3, 2, 2))}, r"routing.weights must have shape \[2, 3, 2\]"),
        ({"routing": Routing(WEIGHTS, IDS)}, "routing.expert_ids must have dtype"),
    ],
)
def test_bad_input_is_named_and_not_counted(change, message):
    layer = make_layer()
    with pytest.raises(ValueError, match=message):
        layer(**{"x": torch.ones(2, 3, 16)} | change)
    assert routing_stats(layer)[""].tokens == 0


def test_bad_construction_and_a_backend_that_cannot_run():
    with pytest.raises(ValueError, match="config must be a MoEConfig"):
        MoELayer({"hidden_size": 16})
    with pytest.raises(ValueError, match="dtype must be one of"):
        MoELayer(MoEConfig(16, 8, 8, 2), dtype=torch.int8)
    with pytest.raises(ValueError, match="backend='hopper' cannot run"):
        MoELayer(MoEConfig(16, 8, 8, 2, backend="hopper"))(torch.ones(2, 16))
