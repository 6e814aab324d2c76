"""The kernels on NCCL, with both engines, both dispatches and moving experts. With one GPU, the ranks share it."""

import dataclasses
import os

import pytest
import torch
import torch.distributed as dist

from tests.lora import test_sharded as lora
from tests.parallel.harness import MODES, Case, assemble, assert_matches_oracle, needs_deepspeed, start, train
from tests.parallel.test_fixed import CONFIG
from tests.parallel.test_parity import in_modes
from tests.parallel.test_steps import assert_one_norm_and_one_skip, step_with_known_gradients
from tests.ranks import Failure, run_ranks
from tests.train.jobs import Job
from tests.train.test_fast_path import EAGER, GPU_MODEL, always_moving

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
CASE = Case(tokens=(9, 20, 5, 14), config=CONFIG)
FULL_STEP = dataclasses.replace(CASE, micro_batches=2, steps=2, max_norm=0.5)
UNEVEN = {
    "every token to rank 0": dataclasses.replace(CASE, crowd=True, frozen=("router.bias",)),
    "no token on one rank, frozen experts": dataclasses.replace(CASE, tokens=(9, 0, 4, 3), frozen=(".experts.",)),
    "unequal token counts, frozen router": dataclasses.replace(CASE, tokens=(1, 5, 6, 33), frozen=("router",)),
}
ZERO_2 = pytest.param("zero2", marks=needs_deepspeed)


def all_of_a_rank(engine, runs):
    ranks = dist.get_world_size()
    results = [train(engine, ep, case, DEVICE) for ep, case in (*runs, runs[-1])]
    return results, [step_with_known_gradients(engine, ranks, mode, CONFIG, DEVICE) for mode in MODES[::3]]


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize("engine", ["fsdp", ZERO_2])
def test_updates_match_one_process_and_repeat_and_all_ranks_skip_together(engine, ranks):
    runs = in_modes({label: (ranks, case) for label, case in UNEVEN.items()}, MODES[2:])
    runs |= in_modes({f"EP {ep}": (ep, FULL_STEP) for ep in (1, 2, 4) if ep <= ranks}, MODES[:: ranks - 1])
    trained, known = zip(*run_ranks(all_of_a_rank, ranks, engine, list(runs.values()), device=DEVICE), strict=True)
    *results, again = zip(*trained, strict=True)
    for (label, (_, case)), by_rank in zip(runs.items(), results, strict=True):
        assert_matches_oracle(by_rank, case, label=label)
    first, second = (assemble([after for _, after, *_ in each]) for each in (results[-1], again))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for by_rank in zip(*known, strict=True):
        assert_one_norm_and_one_skip(by_rank)


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 4), pytest.param("zero2", 2, marks=needs_deepspeed)])
def test_adapters_match_one_process(engine, ranks):
    lora.check(engine, ranks, [(2, "on meta", 0)], DEVICE)


def step_without_rank_1(mode):
    runner, x = start("fsdp", CASE.model(), 2, CASE.in_mode(mode), DEVICE), CASE.batch(0, 0, 0)[0].to(DEVICE)
    runner.accumulate(runner(x).sum())
    runner.step()
    if dist.get_rank() == 1:
        os._exit(1)
    runner.accumulate(runner(x).sum())
    return runner.step()


@pytest.mark.parametrize("mode", MODES[:2])
def test_a_rank_that_dies_stops_its_peer(mode):
    survivor, _ = run_ranks(step_without_rank_1, 2, mode, device=DEVICE, group_timeout=60, timeout=240, check=False)
    assert isinstance(survivor, Failure)
    assert survivor.kind != "hung"


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("deepspeed", marks=needs_deepspeed)])
def test_a_job_resumes_bit_for_bit_and_in_another_layout(tmp_path, engine):
    settings = (*EAGER, f"train.device={DEVICE}", f"engine={engine}", "moe=loss_free", "parallel.ep=2")
    settings += ("parallel.dispatch=fixed", "parallel.rebalance_every=2", "model.config.num_hidden_layers=1")
    whole, resumed = (Job(tmp_path / name, *settings, model=GPU_MODEL) for name in ("whole", "resumed"))
    for job, steps in ((whole, 4), (resumed, 2), (resumed, 4)):
        job.run(f"train.steps={steps}", ranks=2, device=DEVICE, patch=always_moving)
    assert resumed.metric("loss") == whole.metric("loss")
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), rtol=0, atol=0)
    if engine == "fsdp":
        resumed.run("train.steps=5", "parallel.ep=4", "parallel.dispatch=counted", ranks=4, device=DEVICE)
        whole.run("train.steps=5", "parallel.ep=1", "parallel.rebalance_every=0", device=DEVICE)
        assert resumed.metric("loss")[-1] == pytest.approx(whole.metric("loss")[-1], rel=1e-3)  # in bf16
