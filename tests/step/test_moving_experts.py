"""Experts may move at any step of a loop whose passes are compiled and captured."""

import copy

import pytest
import torch.distributed as dist

import moe_layer
from moe_layer import Step
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel import rebalance
from moe_layer.step import step as step_module
from tests.hf.tiny import assert_match
from tests.parallel.harness import force_moves
from tests.ranks import run_ranks
from tests.spies import before
from tests.step.stand_ins import pass_graphs_on_host, without_inductor
from tests.step.test_step import NanoGpt, loss_fn, micro_batches, plain_step


def first_move_after_the_capture(device):
    if device == "cpu":
        pass_graphs_on_host()
    replayed_steps, model = set(), NanoGpt().to(device)
    before(step_module.PassGraphs, "replay", lambda *_: replayed_steps.add(number))
    plain = copy.deepcopy(model)
    moe_layer.parallelize(model, ep_size=2, dispatch="fixed", device=device)
    optimizer, step = moe_layer.optim.AdamW(model), Step(model, loss_fn, compile=False, cuda_graphs=True)
    for number in range(7):
        if number in (2, 6):
            force_moves(model, optimizer)
        batches = [micro_batches(128) for _ in range(2)][dist.get_rank()]
        assert_match({"losses": step(batches)}, {"losses": plain_step(plain, batches, device)}, 1e-3)
    step.release()
    return replayed_steps


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_graph_that_was_captured_before_the_first_move_is_captured_again(device):
    assert run_ranks(first_move_after_the_capture, 2, device, device=device) == [{1, 4, 5, 6}] * 2


def compilations_around_a_move():
    compilations = without_inductor()
    model = moe_layer.parallelize(NanoGpt(), ep_size=2, dispatch="fixed")
    optimizer, step = moe_layer.optim.AdamW(model), Step(model, loss_fn, compile=True)
    assert not rebalance(model, optimizer)
    step(micro_batches())
    force_moves(model, optimizer)
    assert all(experts.slot_of_expert.tolist() != [0, 1, 2, 3] for _, experts in routed_experts(model))
    step(micro_batches())
    return compilations()


def test_a_move_compiles_nothing_again():
    """That could fall within a capture, which it would end."""
    assert run_ranks(compilations_around_a_move, 2) == [1, 1]
