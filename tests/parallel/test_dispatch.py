"""What crosses the wire, when, and what happens to it."""

import copy
import dataclasses
import gc
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoEConfig, MoELayer, Routing
from moe_layer.ops.stored_experts import StoredExperts
from moe_layer.parallel import dispatch_stats, local_part
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.dispatch.packing import ration
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.parallel.wire import GroupWire
from tests import oracle
from tests.parallel.harness import MODES, ZERO, Case, Stack, force_moves, start
from tests.ranks import run_ranks
from tests.spies import before

H, E, K = 16, 8, 3
CONFIG = MoEConfig(H, 24, E, K, init_std=0.2)


def routed_batch(rank, tokens=20):
    """Tokens and a routing with repeated experts, and with ids out of range whose weights are NaN."""
    generator = torch.Generator().manual_seed(rank)
    ids = torch.randint(-1, E + 1, (tokens, K), generator=generator)
    ids[0, 0] = 2**32 + 1  # as an int32 it would be expert 1
    weights = torch.rand(tokens, K, generator=generator).masked_fill((ids < 0) | (ids >= E), torch.nan)
    return torch.randn(tokens, H, generator=generator), ids, weights


def oracle_results(x, ids, weights, config=CONFIG):
    torch.manual_seed(0)
    experts = MoELayer(config).experts
    x, weights = x.double().requires_grad_(), weights.double().requires_grad_()
    y = oracle.experts(x, experts.gate_up_proj, experts.down_proj, ids, weights)
    return y, *torch.autograd.grad(y.square().sum(), (x, weights))


def replay(dtype, backend):
    layer = MoELayer(dataclasses.replace(CONFIG, backend=backend)).to(dtype)
    moe_layer.parallelize(layer, ep_size=dist.get_world_size())
    x, ids, weights = routed_batch(dist.get_rank())
    x, weights = x.to(dtype).requires_grad_(), weights.to(dtype).requires_grad_()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as all_to_all:
        y = layer(x, routing=Routing(ids, weights))
        y.square().sum().backward()
    sent = [(call.args[1].shape[1] * call.args[1].element_size(), call.args[3]) for call in all_to_all.call_args_list]
    return (y.detach(), x.grad, weights.grad), sent[1:], dispatch_stats(layer), dispatch_stats(layer)


@pytest.mark.parametrize(
    ("ranks", "dtype", "backend", "tolerance"),
    [(4, torch.float32, "torch", 1e-6), (2, torch.float64, "torch", 1e-14), (2, torch.float32, "triton", 1e-6)],
)
def test_a_token_travels_once_per_rank_and_returns_summed(ranks, dtype, backend, tolerance):
    for rank, (results, sent, stats, stats_again) in enumerate(run_ranks(replay, ranks, dtype, backend)):
        x, ids, weights = routed_batch(rank)
        for got, want in zip(results, oracle_results(x, ids, weights), strict=True):
            assert oracle.relative_error(got, want) < tolerance

        owners = [[expert // (E // ranks) for expert in token if 0 <= expert < E] for token in ids.tolist()]
        rows = [sum(other in token for token in owners) for other in range(ranks)]
        assert sent[0] == (H * dtype.itemsize, rows)
        assert stats.rows_sent == sum(rows) - rows[rank]
        assert stats.pairs_sent == sum(owner != rank for token in owners for owner in token) > stats.rows_sent
        assert stats.bytes_sent == sum(width * (sum(splits) - splits[rank]) for width, splits in sent)
        assert stats.seconds > 0
        assert stats_again == type(stats)()


class SpyWire(GroupWire):
    def __init__(self, events):
        super().__init__(dist.group.WORLD)
        self.events = events

    def share(self, values):
        table = GroupWire(self.group).share(values)
        return lambda: self.events.append("host waits") or table()

    def exchange(self, rows, send, receive):
        arrival = super().exchange(rows, send, receive)
        if rows.shape[1] != H:
            return arrival
        self.events.append("send")
        return lambda: self.events.append("arrive") or arrival()


def order_of_work(recompute):
    events, bounds = [], []
    layer = moe_layer.parallelize(MoELayer(dataclasses.replace(CONFIG, shared_intermediate_size=8)), ep_size=2)
    layer.dispatcher = AllToAllDispatcher(layer.config, SpyWire(events), TrafficMeter())
    layer.shared_expert.register_forward_hook(lambda *_: events.append("shared"))
    layer.shared_expert.register_full_backward_hook(lambda *_: events.append("shared"))
    before(StoredExperts, "__call__", lambda _, x, routing: bounds.append(routing))
    if recompute:
        layer.forward = lambda x, forward=layer.forward: checkpoint(forward, x, use_reentrant=False)
    y = layer(routed_batch(dist.get_rank())[0].requires_grad_())
    events.append("|")
    y.sum().backward()
    return events, bounds[0].max_pairs, int(((bounds[0].expert_ids >= 0) & (bounds[0].expert_ids < E // 2)).sum())


FORWARD = ["host waits", "send", "shared", "arrive", "send", "arrive"]


def test_the_host_waits_once_and_the_shared_expert_runs_while_rows_travel():
    for events, max_pairs, live_pairs in run_ranks(order_of_work, 2, False):
        assert events == [*FORWARD, "|", "send", "arrive", "send", "shared", "arrive"]
        assert max_pairs == live_pairs


def test_recomputation_does_not_send_the_results_back_again():
    for events, _, _ in run_ranks(order_of_work, 2, True):
        assert events.count("send") == 5
        assert events.count("host waits") == 2


def exchanges_at_ep_1():
    model = moe_layer.parallelize(Stack(CONFIG), ep_size=1)
    with mock.patch.object(dist, "all_to_all_single") as all_to_all:
        model(torch.randn(5, H)).sum().backward()
    return all_to_all.call_count, dispatch_stats(model).bytes_sent


def test_nothing_is_dispatched_at_ep_1():
    assert run_ranks(exchanges_at_ep_1, 2) == [(0, 0)] * 2


def only_one_rank_wants_gradients():
    layer = moe_layer.parallelize(MoELayer(CONFIG).requires_grad_(False), ep_size=2)
    x, ids, weights = routed_batch(dist.get_rank())
    wanted = (x, weights)[dist.get_rank()].requires_grad_()
    loss = layer(x, routing=Routing(ids, weights)).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return wanted.grad / 2


def test_a_rank_serves_gradients_that_only_its_peer_wants():
    for rank, grad in enumerate(run_ranks(only_one_rank_wants_gradients, 2, group_timeout=20)):
        assert oracle.relative_error(grad, oracle_results(*routed_batch(rank))[1 + rank]) < 1e-6


def buffers_alive_after_forward():
    layer = moe_layer.parallelize(MoELayer(CONFIG), ep_size=2)
    buffers, exchange = [], dist.all_to_all_single

    def watch(received, sent, *args, **kwargs):
        buffers.extend(weakref.ref(tensor.untyped_storage()) for tensor in (received, sent) if tensor.shape[1] == H)
        return exchange(received, sent, *args, **kwargs)

    gc.disable()
    with mock.patch.object(dist, "all_to_all_single", watch):
        y = checkpoint(layer, torch.randn(9, H, requires_grad=True), use_reentrant=False)
    for _ in range(4):
        dist.barrier(layer.dispatcher.wire.group)  # gloo's threads let go of their last work
    return len(buffers), sum(buffer() is not None for buffer in buffers), y.requires_grad


def test_a_checkpointed_layer_keeps_no_rows():
    assert run_ranks(buffers_alive_after_forward, 2) == [(4, 0, True)] * 2


def precision_on_the_wire(autocast):
    layer = moe_layer.parallelize(MoELayer(CONFIG), ep_size=2, compute_dtype=None if autocast else torch.bfloat16)
    seen = []
    before(StoredExperts, "__call__", lambda _, x, routing: seen.extend([x.dtype, routing.weights]))
    weights = torch.full((4, K), 1 + 2**-20)
    with torch.autocast("cpu", enabled=autocast):
        y = layer(torch.randn(4, H), routing=Routing(torch.tensor([[0, 1, 7]] * 4), weights))
    y.sum().backward()
    return seen[0], seen[1].unique().tolist(), y.dtype, layer.experts.down_proj.grad.dtype


@pytest.mark.parametrize("autocast", [False, True])
def test_rows_travel_in_bf16_and_weights_in_fp32(autocast):
    expected = (torch.bfloat16, [1 + 2**-20], torch.bfloat16, torch.float32)
    assert run_ranks(precision_on_the_wire, 2, autocast) == [expected] * 2


def compiled_beside_eager():
    model = Stack(CONFIG)
    eager, compiled = (moe_layer.parallelize(copy.deepcopy(model), ep_size=2) for _ in range(2))
    for layer in compiled.layers:
        layer.compile(backend="aot_eager")
    x = routed_batch(dist.get_rank())[0]
    for model in (eager, compiled):
        model(x).square().sum().backward()
    pairs = zip(eager.parameters(), compiled.parameters(), strict=True)
    return max(oracle.relative_error(local_part(got.grad)[0], local_part(want.grad)[0]) for want, got in pairs)


@pytest.mark.slow
def test_compiled_blocks_match_eager():
    assert max(run_ranks(compiled_beside_eager, 2)) < 1e-5


CROWD_TOKENS = (2, 12, 12, 12)


def crowded_batch(rank):
    """Every token chooses rank 0's two experts, and the last token rank 1's too. Later tokens weigh more."""
    tokens = CROWD_TOKENS[rank]
    ids = torch.tensor([[0, 1, -1]] * (tokens - 1) + [[0, 1, 2]])
    return routed_batch(rank, tokens)[0], ids, torch.arange(1.0, tokens + 1)[:, None].repeat(1, K) / 10


def crowd(engine, limits):
    results = []
    for mode, max_rows, capacity_factor in limits:
        torch.manual_seed(0)
        layer = MoELayer(dataclasses.replace(CONFIG, capacity_factor=capacity_factor))
        case = Case(options={"max_rows": max_rows, "activation_checkpointing": True}).in_mode(mode)
        runner = start(engine, layer, 4, case)
        if case.rebalanced:
            force_moves(layer, runner.optimizer)
        x, ids, weights = crowded_batch(dist.get_rank())
        y = runner(x.requires_grad_(), None, Routing(ids, weights.requires_grad_()))
        stats = dispatch_stats(layer)
        runner.accumulate(y.square().sum())
        moe_layer.update_balance(layer)
        results.append(((y.detach(), x.grad, weights.grad), stats, int(moe_layer.routing_stats(layer)[""].dropped)))
    return results


@pytest.mark.parametrize("engine", ["fsdp", ZERO[2]])
def test_a_crowded_rank_stays_within_its_bound_and_drops_are_counted(engine):
    kept_by_limit = {  # (mode, max_rows, capacity_factor): how many of each rank's tokens reach experts 0 and 1
        ("counted", 38, None): CROWD_TOKENS,
        ("counted", 12, None): (2, 3, 3, 4),
        **{(mode, None, None): CROWD_TOKENS for mode in MODES},
        **{(mode, None, 1.0): (1, 5, 5, 5) for mode in MODES},
    }
    results = run_ranks(crowd, 4, engine, list(kept_by_limit))
    for ((mode, max_rows, _), kept), by_rank in zip(kept_by_limit.items(), zip(*results, strict=True), strict=True):
        peak_rows = max(stats.peak_rows for _, stats, _ in by_rank)
        assert peak_rows == sum(kept) if mode == "counted" else peak_rows <= 4 * max(CROWD_TOKENS)
        for rank, (tensors, stats, dropped_pairs) in enumerate(by_rank):
            x, ids, weights = crowded_batch(rank)
            ids[: -kept[rank], :2] = -1
            for got, want in zip(tensors, oracle_results(x, ids, weights), strict=True):
                assert oracle.relative_error(got, want) < 1e-6
            assert dropped_pairs == 2 * (sum(CROWD_TOKENS) - sum(kept))
            assert stats.dropped_rows == (CROWD_TOKENS[rank] - kept[rank] if max_rows else 0)


def test_rationing_fills_the_limit_and_cuts_only_the_largest_requests():
    for _ in range(200):
        wanted, limit = torch.randint(0, 20, (5,)).tolist(), int(torch.randint(1, 80, ()))
        granted = ration(wanted, limit)
        assert sum(granted) == min(limit, sum(wanted))
        assert all(got == asked or max(granted) - 1 <= got < asked for got, asked in zip(granted, wanted, strict=True))
