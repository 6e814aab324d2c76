"""Wrong set-ups and lost ranks end in a clear error on every rank, never in a hang or a wrong model."""

import os
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import moe_layer
from moe_layer import MoELayer
from tests.parallel.harness import CONFIG, MODES, ZERO, Case, H, assemble, force_moves, local_parts, start
from tests.ranks import Failure, run_ranks
from tests.tiers import slow_but

BOTH_ENGINES = ["fsdp", ZERO[2]]


def error_of(function, *args, **kwargs):
    with pytest.raises(ValueError) as caught:  # noqa: PT011
        function(*args, **kwargs)
    return str(caught.value)


def bad_layouts(engine):
    model = Case().but(num_experts=6).model()
    errors = [error_of(start, engine, model, ep) for ep in (4, 3, 0, 2.0)]
    errors += [error_of(start, engine, model, ep, Case(options={"max_rows": rows})) for ep, rows in ((2, 0), (1, 9))]
    errors.append(error_of(start, engine, nn.Linear(2, 2), 2))
    start(engine, model, 2)  # nothing was changed on the way
    return [*errors, error_of(start, engine, model, 2)]


@pytest.mark.parametrize("engine", BOTH_ENGINES)
def test_a_bad_layout_stops_every_rank_and_names_the_argument(engine):
    expected = [
        "ep_size must be a divisor of num_experts (6 in layers.0), got 4",
        "ep_size must be a divisor of the number of ranks (4), got 3",
        "ep_size must be an integer of at least 1, got 0",
        "ep_size must be an integer of at least 1, got 2.0",
        "max_rows must be an integer of at least 1, got 0",
        "max_rows must be None at ep_size=1",
        "model must be a module that holds a MoELayer",
        "model is already sharded",
    ]
    for errors in run_ranks(bad_layouts, 4, engine):
        assert [error[: len(opening)] for error, opening in zip(errors, expected, strict=True)] == expected


@pytest.mark.parametrize("options", [{"compute_dtype": "bf16"}, {"activation_checkpointing": "no"}, {"ep_size": 2}])
def test_bad_options_are_named_before_any_group_is_started(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        moe_layer.parallelize(MoELayer(CONFIG), **options)
    assert not dist.is_initialized()


def wrap_in_ddp(engine):
    model = start(engine, Case().model(), 2).model
    errors = [error_of(DistributedDataParallel, wrapped) for wrapped in (model, nn.Sequential(model))]
    DistributedDataParallel(Case().model())(torch.randn(3, H)).sum().backward()  # an unsharded model is welcome
    return errors, local_parts(model)


@pytest.mark.parametrize("engine", BOTH_ENGINES)
def test_plain_ddp_is_refused_before_it_overwrites_experts(engine):
    errors, parts = zip(*run_ranks(wrap_in_ddp, 2, engine), strict=True)
    assert all("would overwrite them with rank 0's" in error for both in errors for error in both)
    torch.testing.assert_close(assemble(parts), Case().model().state_dict(), rtol=0, atol=0, check_dtype=False)


def lose_a_rank(engine, fate, folder):
    """The last rank stalls or dies. Each survivor then uses a different group: dispatch, expert replicas, all ranks."""
    model = start(engine, MoELayer(CONFIG), 2).model
    mesh = model.experts.placement.mesh if engine != "fsdp" else model.experts.down_proj.device_mesh
    rank = dist.get_rank()
    dist.barrier()
    if rank == 3:
        while fate == "stalls" and len(list(folder.iterdir())) < 3:
            time.sleep(0.1)
        os._exit(1)
    try:
        if rank == 2:
            model.dispatcher.dispatch(torch.ones(1, H), moe_layer.Routing(torch.ones(1, 3).long(), torch.ones(1, 3)))
        elif rank == 1:
            dist.all_reduce(torch.ones(1), group=mesh.get_group("dp"))
        else:
            model(torch.ones(1, H))
    finally:
        (folder / str(rank)).touch()
        while fate == "stalls" and len(list(folder.iterdir())) < 3:  # leaving would free the others early
            time.sleep(0.1)


@pytest.mark.parametrize("fate", slow_but(["stalls", "dies"], "dies"))
@pytest.mark.parametrize("engine", BOTH_ENGINES)
def test_a_lost_rank_raises_in_every_group_within_the_timeout(engine, fate, tmp_path):
    results = run_ranks(lose_a_rank, 4, engine, fate, tmp_path, group_timeout=10, timeout=90, check=False)
    assert [result.kind for result in results] == ["RuntimeError"] * 3 + ["died"], results
    assert fate == "dies" or all("Timed out" in result.message for result in results[1:3])


def stall_in(where, folder):
    layer = moe_layer.parallelize(MoELayer(CONFIG).requires_grad_(False), ep_size=2, dispatch="fixed")
    layer.set_reshard_after_forward(False)  # so that the next wait is not FSDP2's
    layer(torch.ones(1, H))
    while dist.get_rank() == 1 and not (folder / "gave up").exists():
        time.sleep(0.05)
    if dist.get_rank() == 0:
        try:
            layer(torch.ones(1, H)) if where == "fixed dispatch" else force_moves(layer, None)
        finally:
            (folder / "gave up").touch()


@pytest.mark.parametrize("where", ["fixed dispatch", "rebalance"])
def test_a_stalled_rank_raises_in_fixed_dispatch_and_in_rebalance(where, tmp_path):
    survivor, _ = run_ranks(stall_in, 2, where, tmp_path, group_timeout=4, timeout=60, check=False)
    assert "Timed out" in survivor.message


def drift_apart(how):
    layers = moe_layer.parallelize(nn.ModuleList(MoELayer(CONFIG) for _ in range(2)), ep_size=2)
    for layer in layers:
        layer.set_reshard_after_forward(False)
        layer(torch.ones(1, H))
    with torch.set_grad_enabled(how != "gradients" or dist.get_rank() == 0):
        layers[dist.get_rank() if how == "layers" else 0](torch.ones(1, H))


@pytest.mark.parametrize(("how", "clue"), [("layers", "rank 1 runs MoE layer 1"), ("gradients", "gradients off")])
def test_ranks_that_are_out_of_step_all_raise(how, clue):
    for result in run_ranks(drift_apart, 2, how, check=False):
        assert isinstance(result, Failure)
        assert "out of step" in result.message
        assert clue in result.message


def evaluate_unequal_batches(case, device="cpu"):
    model = case.model().to(device)
    x = torch.randn(3, 5, case.config.hidden_size, device=device)[: 1 + 2 * (dist.get_rank() % 2)]
    want = model(x).detach()
    runner = start("fsdp", model.eval(), 2, case, device)
    if case.rebalanced:
        force_moves(model, runner.optimizer)
    with torch.no_grad():
        return torch.cat([model(x[step : step + 1]) for step in range(3)]).cpu(), want.cpu()


def evaluate_in_every_mode():
    return [evaluate_unequal_batches(Case().in_mode(mode)) for mode in MODES]


def test_a_rank_that_runs_out_of_batches_keeps_step_with_empty_ones():
    for results in run_ranks(evaluate_in_every_mode, 2):
        for got, want in results:
            torch.testing.assert_close(got, want)


def train_with_no_group(launcher):
    if not launcher:
        del os.environ["RANK"], os.environ["WORLD_SIZE"]
    model = moe_layer.parallelize(MoELayer(CONFIG), ep_size=2 if launcher else 1)
    parameters = list(model.parameters())
    y = model(torch.ones(2, 3, H))
    y += 1  # in place, as residual streams often are
    y.sum().backward()
    return dist.get_world_size(), all(parameter.grad is not None for parameter in parameters)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_lone_layer_trains_with_no_group_started_and_its_output_changed_in_place(ranks):
    assert run_ranks(train_with_no_group, ranks, ranks > 1, init_group=False) == [(ranks, True)] * ranks
