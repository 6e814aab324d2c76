import math
from fractions import Fraction

import pytest
import torch

from moe_layer import Routing, routing_stats
from tests import oracle
from tests.layers import every_checkpointing, every_router, make_layer, make_tokens, on_device
from tests.oracle import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy, in the interpreter, on inf and NaN

OPTIONS = {
    "softmax": {},
    "renormalised": {"renormalize": True, "routing_scale": 2.5, "router_bias": True},
    "softmax after": {"score_before_topk": False},
    "biased softmax": {"selection_bias": True},
    "biased logits": {"selection_bias": True, "score_before_topk": False},
    "sigmoid": {"score": "sigmoid"},
    "sigmoid after": {"score": "sigmoid", "score_before_topk": False, "renormalize": True},
    "softmax groups": {"num_groups": 4, "top_groups": 2},
    "groups of one": {"num_groups": 8, "top_groups": 3, "score": "sigmoid"},
    "deepseek": {"score": "sigmoid", "selection_bias": True, "num_groups": 2, "top_groups": 1, "renormalize": True},
    "all experts": {"E": 3, "K": 3},
}


@every_router
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_choice_weights_and_gradients_match_the_oracle(target, options):
    layer = make_layer(target, **options)
    router, x = layer.router, make_tokens(layer, 3, 23)
    if router.selection_bias is not None:
        router.selection_bias.normal_(std=0.2)
    routing = router(x)
    logits = x.double().flatten(0, 1) @ router.weight.double().T + (0 if router.bias is None else router.bias.double())
    ids, weights = oracle.route(logits, layer.config, router.selection_bias)

    assert torch.equal(routing.expert_ids, ids)
    assert routing.weights.dtype == torch.float32
    assert relative_error(routing.weights, weights) < 2e-6
    leaves, pull = [x, *router.parameters()], torch.randn_like(weights)
    gradients = (torch.autograd.grad((result * pull).sum(), leaves) for result in (routing.weights, weights))
    for got, want in zip(*gradients, strict=True):
        assert relative_error(got, want) < 1e-5


@every_router
@pytest.mark.parametrize("autocast", [False, True])
def test_logits_that_bf16_cannot_tell_apart(target, autocast):
    backend = "torch" if target.device == "cpu" and autocast else target.backend
    layer = make_layer(target._replace(backend=backend, dtype=torch.float32 if autocast else torch.bfloat16))
    x = torch.zeros_like(make_tokens(layer, 1))
    x[0, :2] = 1
    with torch.no_grad():
        layer.router.weight.zero_()[:2, :2] = on_device(layer, [[8, 0], [8, 1 / 128]])
    with torch.autocast(target.device, torch.bfloat16, enabled=autocast):
        routing = layer.router(x)
    assert routing.expert_ids.tolist() == [[1, 0]]
    assert (routing.weights[0, 0] / routing.weights[0, 1]).item() == pytest.approx(math.exp(1 / 128), rel=1e-5)


@every_router
@pytest.mark.parametrize("name", ["softmax", "biased softmax", "softmax groups", "deepseek"])
def test_ties_go_to_the_lower_id(target, name):
    layer = make_layer(target, **OPTIONS[name])
    logits = on_device(layer, [[0] * 8, [0, 0, 0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 0, 1, 0, 1], [0.0, -0.0] * 4])
    assert layer.router.route(logits).expert_ids.tolist() == [[0, 1], [4, 5], [1, 3], [0, 1]]


@every_router
def test_saturated_scores_still_rank_by_their_logits(target):
    layer = make_layer(target, score="sigmoid")
    logits = on_device(layer, [range(30, 38), range(-208, -200)])
    assert layer.router.route(logits).expert_ids.tolist() == [[7, 6], [7, 6]]


@every_router
@every_checkpointing
@pytest.mark.parametrize("case", ["zero router", "jitter"])
def test_checkpointing_repeats_the_choice(target, run, case):
    layer = make_layer(target, jitter=0.5 if case == "jitter" else 0.0)
    if case == "zero router":
        torch.nn.init.zeros_(layer.router.weight)
    x = make_tokens(layer, 32)

    def weighted_ids(x):
        routing = layer.router(x)
        return routing.weights * (routing.expert_ids + 1)

    def gradients(run):
        torch.manual_seed(1)
        x.grad = layer.router.weight.grad = None
        output = run(weighted_ids, x)
        torch.rand(5, device=target.device)  # later layers move the generator on
        output.sum().backward()
        return output, x.grad, layer.router.weight.grad

    plain = gradients(lambda function, x: function(x))
    assert plain[2].any()
    assert all(map(torch.equal, gradients(run), plain))


def test_jitter_scales_the_routers_input_in_training_alone():
    layer = make_layer(jitter=0.25)
    torch.nn.init.eye_(layer.router.weight)
    x = torch.full((500, 16), 2.0)
    factors = layer.router.logits(x) / 2
    assert 0.75 <= factors.min() < 0.76
    assert 1.24 < factors.max() <= 1.25
    assert (x == 2).all()
    assert (layer.eval().router.logits(x) == 2).all()


@every_router
def test_a_negative_bias_cannot_let_a_barred_group_in(target):
    layer = make_layer(target, **OPTIONS["deepseek"])
    layer.router.selection_bias.fill_(-5)
    logits = torch.randn(64, 8, device=target.device)
    ids = layer.router.route(logits).expert_ids
    best_group = logits.sigmoid().view(64, 2, 4).topk(2).values.sum(-1).argmax(-1)
    assert torch.equal(ids // 4, best_group[:, None].expand(-1, 2))
    assert best_group.unique().tolist() == [0, 1]


@every_router
@pytest.mark.parametrize("name", ["softmax", "sigmoid after", "deepseek"])
def test_a_nan_token_shows_and_disturbs_no_other(target, name):
    layer = make_layer(target, **OPTIONS[name])
    x = make_tokens(layer, 32).detach()
    clean = layer.router(x)
    x[7, 3] = torch.nan
    routing, others = layer.router(x), torch.arange(32, device=target.device) != 7
    assert len(set(routing.expert_ids[7].tolist()) & set(range(8))) == 2
    assert routing.weights[7].isnan().all()
    assert torch.equal(routing.expert_ids[others], clean.expert_ids[others])
    assert torch.equal(routing.weights[others], clean.weights[others])


@every_router
@pytest.mark.parametrize("name", ["sigmoid after", "deepseek"])
@pytest.mark.parametrize("level", [-60.0, -200.0])
def test_vanishing_sigmoid_scores_still_renormalise(target, name, level):
    layer = make_layer(target, **OPTIONS[name])
    logits = torch.full((32, 8), level, device=target.device, requires_grad=True)
    routing = layer.router.route(logits)
    routing.weights[:, 0].sum().backward()
    assert routing.expert_ids.tolist() == [[0, 1]] * 32
    torch.testing.assert_close(routing.weights, torch.full_like(routing.weights, 0.5))
    torch.testing.assert_close(logits.grad, on_device(layer, [[0.25, -0.25, 0, 0, 0, 0, 0, 0]] * 32))


def heaviest_pairs(ids, weights, capacity):
    """Which pairs stay: each expert's `capacity` heaviest, and the earlier token in a tie."""
    kept = torch.zeros_like(ids, dtype=torch.bool)
    for expert in range(8):
        pairs = sorted((ids == expert).nonzero().tolist(), key=lambda pair: -weights[tuple(pair)].item())
        for pair in pairs[:capacity]:
            kept[tuple(pair)] = True
    return kept


@every_router
@pytest.mark.parametrize("name", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("factor", "T", "shift"), [("1.0", 64, 0), ("1.0", 64, -10), ("0.5", 33, 0), ("1.1", 200, 0)])
def test_capacity_drops_the_lightest_pairs_and_counts_them(target, name, factor, T, shift):
    layer = make_layer(target, capacity_factor=float(factor), **OPTIONS[name])
    logits = torch.randn(T, 8, device=target.device) + on_device(layer, [1, 0.5, 0, 0, 0, 0, 0, 0]) + shift
    routing = layer.router.route(logits.requires_grad_())
    ids, weights = oracle.route(logits, layer.config)
    kept = heaviest_pairs(ids.cpu(), weights.cpu(), math.ceil(Fraction(factor) * T * 2 / 8)).to(target.device)

    assert torch.equal(routing.expert_ids, torch.where(kept, ids, -1))
    assert relative_error(routing.weights, weights * kept) < 1e-5
    gradients = (torch.autograd.grad(result.sum(), logits)[0] for result in (routing.weights, weights * kept))
    assert relative_error(*gradients) < 1e-5
    stats = routing_stats(layer)[""]
    assert stats.dropped == (~kept).sum() > 0
    assert torch.equal(stats.load, ids.flatten().bincount(minlength=8))


@pytest.mark.parametrize(("factor", "kept"), [(1e-9, 1), (1.0, 3), (1e30, 12)])
@pytest.mark.parametrize("training", [True, False])
def test_capacity_keeps_the_earlier_of_equal_pairs(factor, kept, training):
    routing = make_layer(capacity_factor=factor).train(training).router.route(torch.zeros(12, 8))
    assert routing.expert_ids.tolist() == [[0, 1]] * kept + [[-1, -1]] * (12 - kept)


@every_router
def test_padding_takes_no_capacity_and_adds_none(target):
    layer = make_layer(target, capacity_factor=1.0)
    logits, mask = torch.randn(64, 8, device=target.device), torch.arange(64, device=target.device) % 4 == 3
    logits[~mask] *= 10
    padded, alone = layer.router.route(logits, mask), layer.router.route(logits[mask])
    assert torch.equal(padded.expert_ids[mask], alone.expert_ids)
    assert (alone.expert_ids == -1).any()
    assert (padded.expert_ids[~mask] == -1).all()
    assert not padded.weights[~mask].any()


@every_router
@pytest.mark.parametrize("capacity_factor", [None, 100.0])
def test_padding_that_is_not_skipped_is_routed_but_not_counted(target, capacity_factor):
    layer = make_layer(target, skip_padding=False, capacity_factor=capacity_factor)
    logits, mask = torch.randn(16, 8, device=target.device), torch.arange(16, device=target.device) < 10
    routing = layer.router.route(logits, mask)
    ids, weights = oracle.route(logits, layer.config)
    assert torch.equal(routing.expert_ids, ids)
    assert relative_error(routing.weights, weights) < 2e-6
    assert torch.equal(routing_stats(layer)[""].load, ids[:10].flatten().bincount(minlength=8))


@every_router
@pytest.mark.parametrize("renormalize", [False, True])
def test_given_ids_are_weighted_by_the_router(target, renormalize):
    layer = make_layer(target, renormalize=renormalize)
    logits = torch.randn(4, 8, device=target.device, requires_grad=True)
    ids = on_device(layer, [[5, 2], [-1, 3], [8, -7], [7, 0]], torch.int64)
    routing = layer.router.route(logits, None, ids)

    live = (ids >= 0) & (ids < 8)
    want = logits.double().softmax(-1).gather(1, ids.clamp(0, 7)) * live
    want = want / (want.sum(-1, keepdim=True) + ~live.any(-1, keepdim=True)) if renormalize else want
    assert torch.equal(routing.expert_ids, torch.where(live, ids, -1))
    assert relative_error(routing.weights, want) < 2e-6
    assert relative_error(*(torch.autograd.grad(w[:, 1].sum(), logits)[0] for w in (routing.weights, want))) < 1e-5
    assert routing_stats(layer)[""].load.tolist() == [1, 0, 1, 1, 0, 1, 0, 1]


def test_a_replayed_routing_obeys_the_mask_and_the_capacity():
    layer = make_layer(capacity_factor=2.0)  # room for 2 pairs, given 4 real tokens
    ids = torch.tensor([[0, 1], [0, 2], [0, 1], [0, 9], [1, 0]])
    weights = torch.tensor([[0.9, 0.9], [0.2, 0.1], [0.5, 0.1], [0.1, torch.nan], [0.3, 0.4]])
    routing = layer.router.replay(Routing(ids, weights), torch.tensor([False, True, True, True, True]))
    assert routing.expert_ids.tolist() == [[-1, -1], [-1, 2], [0, 1], [-1, -1], [1, 0]]
    stats = routing_stats(layer)[""]
    assert (stats.load.tolist(), stats.tokens, stats.dropped) == ([4, 2, 1, 0, 0, 0, 0, 0], 4, 2)
