import copy
import gc
import math
import warnings

import pytest
import torch
from torch import nn

from moe_layer import Routing, routing_stats, update_balance, with_aux_loss
from moe_layer.core.autograd_state import after_backward, in_backward, in_function_forward
from tests import oracle
from tests.layers import CHECKPOINTING, every_checkpointing, every_router, make_layer, make_tokens, on_device
from tests.oracle import relative_error

BOTH_LOSSES = {"aux_loss_weight": 0.01, "z_loss_weight": 0.001}


def idle_loss(layer, x, mask=None, run=CHECKPOINTING["plain"]):
    """A task loss that reaches the router and has no gradient, so that only the auxiliary one is left."""
    return 0 * run(lambda x: layer.router(x, mask).weights, x).sum()


def aux_gradient(layer, x, mask=None, **options):
    layer.zero_grad()
    with_aux_loss(idle_loss(layer, x, mask, **options), layer).backward()
    return layer.router.weight.grad


def oracle_losses(layer, sequences, share=None):
    """The load-balancing loss, the z-loss and the entropy, each a mean over the tokens of `sequences`."""
    config, totals = layer.config, 0
    for x in filter(len, sequences):
        logits = x.double() @ layer.router.weight.double().T
        scores = logits.softmax(-1) if config.score == "softmax" else logits.sigmoid()
        probability = scores / scores.sum(-1, keepdim=True)
        ids, _ = oracle.route(logits, config, layer.router.selection_bias)
        own_share = ids.flatten().bincount(minlength=config.num_experts) / ids.numel()
        load_loss = config.num_experts * (probability * (own_share if share is None else share)).sum()
        entropy = -(probability * probability.log()).sum()
        totals = totals + torch.stack([load_loss, logits.logsumexp(-1).square().sum(), entropy])
    return totals / sum(map(len, sequences))


def oracle_gradient(layer, sequences, share=None):
    load_loss, z_loss, _ = oracle_losses(layer, sequences, share)
    loss = layer.config.aux_loss_weight * load_loss + layer.config.z_loss_weight * z_loss
    return torch.autograd.grad(loss, layer.router.weight)[0]


def steer(layer, loads):
    """A training forward that gives expert e `loads[e]` pairs."""
    ids = torch.arange(len(loads)).repeat_interleave(torch.tensor(loads))
    ids = on_device(layer, torch.stack([ids, torch.full_like(ids, -1)], 1), torch.int64)
    layer.router.replay(Routing(ids, torch.ones_like(ids, dtype=torch.float32)))


@every_router
@pytest.mark.parametrize("score", ["softmax", "sigmoid"])
@pytest.mark.parametrize(
    ("scope", "weights"),
    [("micro_batch", (0.01, 0.0)), ("micro_batch", (0.0, 0.001)), ("sequence", (0.01, 0.001))],
    ids=str,
)
def test_losses_follow_their_formulas(target, score, scope, weights):
    layer = make_layer(target, score=score, aux_loss_scope=scope, aux_loss_weight=weights[0], z_loss_weight=weights[1])
    x = make_tokens(layer, 4, 19)
    mask = torch.arange(19, device=target.device) < on_device(layer, [[19], [0], [7], [1]])
    sequences = [row[real] for row, real in zip(x, mask, strict=True)] if scope == "sequence" else [x[mask]]

    assert relative_error(aux_gradient(layer, x, mask), oracle_gradient(layer, sequences)) < 2e-5
    assert x.grad[mask].any()
    assert not x.grad[~mask].any()
    stats = routing_stats(layer)[""]
    reported = torch.stack([stats.load_loss, stats.z_loss, stats.entropy]).double()
    torch.testing.assert_close(reported, oracle_losses(layer, sequences).detach(), rtol=1e-5, atol=0)


@every_router
def test_the_global_batch_loss_uses_the_last_steps_loads(target):
    layer = make_layer(target, aux_loss_weight=0.01, aux_loss_scope="global_batch")
    first, second, x = make_tokens(layer, 3, 20).detach()
    for batch in (first, second):
        assert aux_gradient(layer, batch).abs().max() < 1e-8  # no loads are known yet
    update_balance(layer)
    update_balance(layer)  # a step with no tokens keeps them

    ids, _ = oracle.route(torch.cat([first, second]) @ layer.router.weight.T, layer.config)
    share = ids.flatten().bincount(minlength=8) / 80
    assert relative_error(aux_gradient(layer, x), oracle_gradient(layer, [x], share)) < 2e-5
    halves = (aux_gradient(layer, x[:10]) + aux_gradient(layer, x[10:])) / 2
    assert relative_error(halves, oracle_gradient(layer, [x], share)) < 2e-5


@every_router
@pytest.mark.parametrize("capacity_factor", [None, 1.0])
def test_padding_changes_no_loss_count_or_gradient(target, capacity_factor):
    bare = make_layer(target, capacity_factor=capacity_factor, **BOTH_LOSSES)
    padded, x, mask = copy.deepcopy(bare), make_tokens(bare, 64), torch.arange(64, device=target.device) % 8 == 5
    assert relative_error(aux_gradient(padded, x, mask), aux_gradient(bare, x[mask])) < 1e-5
    torch.testing.assert_close(vars(routing_stats(padded)[""]), vars(routing_stats(bare)[""]))


@every_router
@pytest.mark.parametrize("scope", ["micro_batch", "sequence", "global_batch"])
@pytest.mark.parametrize("shape", [(2, 8), (2, 0), (0, 8)], ids=str)
def test_no_real_token_gives_zeros(target, scope, shape):
    layer = make_layer(target, aux_loss_scope=scope, capacity_factor=1.0, **BOTH_LOSSES)
    mask = torch.zeros(shape, dtype=torch.bool, device=target.device)
    assert not aux_gradient(layer, make_tokens(layer, *shape), mask).any()
    update_balance(layer)
    stats = routing_stats(layer)[""]
    assert not any(value.any() for value in (*vars(stats).values(), stats.imbalance))


@every_router
@pytest.mark.parametrize("scope", ["micro_batch", "sequence"])
def test_accumulation_and_loss_scaling_give_the_same_gradient(target, scope):
    layer = make_layer(target, aux_loss_scope=scope, **BOTH_LOSSES)
    x = make_tokens(layer, 1, 16).detach()
    want = aux_gradient(layer, x.expand(4, -1, -1))
    assert relative_error(want, oracle_gradient(layer, [x[0]])) < 2e-5

    recipes = {
        "divided afterwards": (lambda loss: with_aux_loss(loss, layer) / 4, 1),
        "given its share": (lambda loss: with_aux_loss(loss / 4, layer, weight=0.25), 1),
        "its share as a tensor": (lambda loss: with_aux_loss(loss / 4, layer, weight=on_device(layer, 0.25)), 1),
        "under a loss scale": (lambda loss: with_aux_loss(loss, layer) / 4 * 2**16, 2**16),
        "called twice": (lambda loss: with_aux_loss(with_aux_loss(loss, layer), layer, weight=0.25), 1),
    }
    for name, (recipe, scale) in recipes.items():
        layer.zero_grad()
        for _ in range(4):
            recipe(idle_loss(layer, x)).backward()
        assert relative_error(layer.router.weight.grad / scale, want) < 1e-5, name


@pytest.mark.parametrize("one_backward", [True, False])
def test_micro_batches_in_flight_keep_their_own_weights(one_backward):
    layer = make_layer(**BOTH_LOSSES)
    batches = list(zip(make_tokens(layer, 2, 16).detach(), (0.25, 0.75), strict=True))
    losses = [with_aux_loss(idle_loss(layer, x), layer, weight=weight) for x, weight in batches]
    for loss in [sum(losses)] if one_backward else losses:
        loss.backward()
    want = sum(weight * oracle_gradient(layer, [x]) for x, weight in batches)
    assert relative_error(layer.router.weight.grad, want) < 2e-5


@every_router
@every_checkpointing
def test_the_gradient_survives_checkpointing_and_doubles_with_its_weight(target, run):
    single, double = (make_layer(target, aux_loss_weight=weight) for weight in (0.01, 0.02))
    double.load_state_dict(single.state_dict())
    x = make_tokens(single, 32)
    want = oracle_gradient(single, [x])
    assert relative_error(aux_gradient(single, x, run=run), want) < 2e-5
    assert relative_error(aux_gradient(double, x, run=run), 2 * want) < 2e-5


def test_the_auxiliary_gradient_adds_to_the_tasks_and_leaves_the_loss_alone():
    layer = make_layer(**BOTH_LOSSES)
    x = make_tokens(layer, 32)
    (task,) = torch.autograd.grad(layer.eval()(x).square().mean(), layer.router.weight)
    loss = layer.train()(x).square().mean()
    same = with_aux_loss(loss, layer)
    same /= 2  # as loops do, in place
    same.backward()
    assert same == loss / 2
    assert relative_error(layer.router.weight.grad, (task + oracle_gradient(layer, [x])) / 2) < 1e-5


@every_router
def test_each_layer_is_judged_alone(target):
    """Four layers that collapse onto different experts would look balanced if they were pooled."""
    model = nn.ModuleList(make_layer(target) for _ in range(5))
    pairs = torch.eye(4, device=target.device).repeat_interleave(2, 1) * 30
    for layer, logits in zip(model, [*pairs[:, None].expand(-1, 4, -1), pairs], strict=True):
        layer.router.route(logits)
    stats = routing_stats(model)
    assert list(stats) == ["0", "1", "2", "3", "4"]
    assert [layer.load_loss.item() for layer in stats.values()] == pytest.approx([4, 4, 4, 4, 1])
    assert [layer.imbalance.item() for layer in stats.values()] == [4, 4, 4, 4, 1]
    assert [layer.dead_experts.item() for layer in stats.values()] == [6, 6, 6, 6, 0]
    assert stats["4"].entropy.item() == pytest.approx(math.log(2), rel=1e-5)


@every_checkpointing
def test_backward_without_the_scale_raises_even_after_one_with_it(run):
    layer = make_layer(z_loss_weight=0.1)
    x = make_tokens(layer, 8)
    for _ in range(2):
        with pytest.raises(RuntimeError, match="with_aux_loss"):
            idle_loss(layer, x, run=run).backward()
        assert aux_gradient(layer, x, run=run).any()


def test_a_layer_that_is_used_twice_counts_twice():
    layer = make_layer(**BOTH_LOSSES)
    first, second = make_tokens(layer, 2, 16).detach()
    with_aux_loss(idle_loss(layer, first) + idle_loss(layer, second), layer).backward()
    want = oracle_gradient(layer, [first]) + oracle_gradient(layer, [second])
    assert relative_error(layer.router.weight.grad, want) < 2e-5
    assert routing_stats(layer)[""].tokens == 32


def test_a_frozen_router_still_sends_the_auxiliary_gradient_to_its_input():
    layer = make_layer(aux_loss_weight=1.0).requires_grad_(False)
    x = make_tokens(layer, 16)
    aux_gradient(layer, x)
    assert relative_error(x.grad, torch.autograd.grad(oracle_losses(layer, [x])[0], x)[0]) < 2e-5


@every_router
@every_checkpointing
def test_a_step_counts_each_token_once_and_evaluation_none(target, run):
    layer = make_layer(target, bias_update_rate=0.01, **BOTH_LOSSES)
    x = make_tokens(layer, 24)
    for _ in range(2):
        aux_gradient(layer, x, run=run)
        update_balance(layer)
        stats, bias = routing_stats(layer)[""], layer.router.selection_bias.clone()
        assert (stats.load.sum(), stats.tokens) == (48, 24)

        layer.eval()
        idle_loss(layer, x, run=run).backward()
        layer.train()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                layer.router(x)
        update_balance(layer)
        assert routing_stats(layer)[""].tokens == 0
        assert torch.equal(layer.router.selection_bias, bias)
        assert stats.tokens == 24  # statistics that were handed out do not change


@every_router
@pytest.mark.parametrize("cast", [lambda m: m.to(torch.bfloat16), nn.Module.half, nn.Module.double])
def test_a_cast_rounds_neither_the_bias_nor_the_counts(target, cast):
    layer = make_layer(target, E=2, bias_update_rate=0.001, aux_loss_weight=0.01, aux_loss_scope="global_batch")
    layer.router.selection_bias.fill_(1.0001)
    cast(layer)
    steer(layer, [1000, 1001])
    update_balance(layer)
    assert layer.router.selection_bias.dtype == torch.float32
    assert layer.router.selection_bias.tolist() == pytest.approx([1.0011, 0.9991], abs=1e-6)
    for load in (routing_stats(layer)[""].load, layer.router.global_load):
        assert (load.dtype, load.tolist()) == (torch.int64, [1000, 1001])


def test_a_narrow_default_dtype_rounds_no_statistic():
    layer = make_layer()
    torch.set_default_dtype(torch.bfloat16)
    try:
        steer(layer, [1] * 8)
        layer.router.route(torch.zeros(1001, 8, dtype=torch.float32))
    finally:
        torch.set_default_dtype(torch.float32)
    assert routing_stats(layer)[""].load_loss.item() == pytest.approx(1001 / 1009)


def test_a_bias_that_is_loaded_in_bf16_still_moves():
    layer = make_layer(E=2, bias_update_rate=0.001)
    layer.load_state_dict({name: torch.ones_like(t).bfloat16() for name, t in layer.state_dict().items()}, assign=True)
    steer(layer, [1, 2])
    update_balance(layer)
    assert layer.router.selection_bias.tolist() == pytest.approx([1.001, 0.999])


def test_the_bias_moves_by_the_whole_steps_loads():
    layer = make_layer(E=4, bias_update_rate=0.5)
    steer(layer, [9, 0, 2, 1])
    steer(layer, [0, 3, 2, 0])
    assert not layer.router.selection_bias.any()
    update_balance(layer)
    assert layer.router.selection_bias.tolist() == [-0.5, 0.5, 0.5, 0.5]
    steer(layer, [1, 2, 3, 2])
    update_balance(layer)
    assert layer.router.selection_bias.tolist() == [0, 0.5, 0, 0.5]


@pytest.mark.parametrize(
    "options",
    [
        {"bias_update_rate": 0.02},
        *({"aux_loss_weight": 1.0, "aux_loss_scope": scope} for scope in ("micro_batch", "sequence", "global_batch")),
    ],
    ids=str,
)
def test_balancing_evens_out_a_lopsided_router(options):
    layer = make_layer(router_bias=True, **options)
    layer.router.bias.data[0] = 2
    optimizer, imbalances = torch.optim.SGD(layer.router.parameters(), lr=0.5), []
    for _ in range(40):
        aux_gradient(layer, make_tokens(layer, 4, 128))
        optimizer.step()
        update_balance(layer)
        imbalances.append(routing_stats(layer)[""].imbalance)
    assert imbalances[0] > 2.5
    assert imbalances[-1] < 1.5


@pytest.mark.parametrize(
    "options", [{"bias_update_rate": 0.1}, {"aux_loss_weight": 0.1, "aux_loss_scope": "global_batch"}]
)
def test_forgetting_update_balance_warns(options):
    layer = make_layer(**options)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(200):
            steer(layer, [1])
        update_balance(layer)
        for _ in range(255):
            steer(layer, [1])
    with pytest.warns(UserWarning, match="update_balance"):
        steer(layer, [1])


def test_unread_statistics_take_no_more_memory():
    layer = make_layer(**BOTH_LOSSES)
    x = make_tokens(layer, 8)

    def tensors_alive_after(steps):
        for _ in range(steps):
            aux_gradient(layer, x)
        gc.collect()
        return sum(type(value) is torch.Tensor for value in gc.get_objects())

    assert tensors_alive_after(10) >= tensors_alive_after(490)
    stats = routing_stats(layer)[""]
    assert stats.tokens == 4000
    assert not any(value.requires_grad for value in vars(stats).values())


def test_two_models_in_turn_share_nothing():
    first = make_layer(bias_update_rate=0.1, **BOTH_LOSSES)
    second, x = copy.deepcopy(first), make_tokens(first, 16).detach()
    losses = [with_aux_loss(idle_loss(first, x), first, weight=3.0), with_aux_loss(idle_loss(second, x[:5]), second)]
    sum(losses).backward()
    assert relative_error(first.router.weight.grad, 3 * oracle_gradient(first, [x])) < 2e-5
    assert relative_error(second.router.weight.grad, oracle_gradient(second, [x[:5]])) < 2e-5
    update_balance(first)
    assert [routing_stats(model)[""].tokens for model in (first, second)] == [16, 5]
    assert not second.router.selection_bias.any()
    with pytest.raises(RuntimeError, match="with_aux_loss"):
        with_aux_loss(idle_loss(second, x), first).backward()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda layer: with_aux_loss(torch.ones(2), layer), r"loss must have shape \[\], got \[2\]"),
        (lambda layer: with_aux_loss(1.0, layer), "loss must be a tensor"),
        (lambda layer: with_aux_loss(torch.ones(()), layer, weight=-1), "weight must be"),
        (lambda layer: with_aux_loss(torch.ones(()), layer, weight=math.nan), "weight must be"),
        (lambda layer: with_aux_loss(torch.ones(()), layer, weight=torch.ones(3)), "weight must"),
        (lambda layer: with_aux_loss(torch.ones(()), nn.Linear(1, 1)), "model must be a module that holds a MoELayer"),
        (lambda layer: update_balance(layer.parameters()), "model must be a torch.nn.Module"),
        (lambda layer: routing_stats(nn.Identity()), "model must be a module that holds a MoELayer, got 'Identity'"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(make_layer(**BOTH_LOSSES))


@pytest.mark.parametrize(
    ("name", "states"),
    [
        ("plain", [(False, False)]),
        ("checkpointed", [(False, False), (False, True)]),
        ("reentrant", [(True, False), (False, True)]),
    ],
)
def test_autograd_tells_a_first_pass_from_its_recomputation(name, states):
    seen = []

    def note(x):
        seen.append((in_function_forward(), in_backward()))
        return x.sin()

    CHECKPOINTING[name](note, torch.ones((), requires_grad=True)).backward()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            note(torch.ones(()))
    assert seen == [*states, (False, False), (False, False)]


def test_autograd_calls_back_after_the_outermost_backward():
    events, x = [], torch.ones((), requires_grad=True)
    x.register_hook(lambda _: events.append("input"))
    y = CHECKPOINTING["reentrant"](torch.sin, x * 2)
    y.register_hook(lambda _: after_backward(lambda: events.append("end")))
    y.backward()
    assert events == ["input", "end"]
