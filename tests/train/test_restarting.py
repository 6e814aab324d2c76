"""A job whose plan was wrong goes on with the next smaller one, on all ranks together."""

import os
import re
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import pytest
import torch

from moe_layer.train.errors import JobError
from moe_layer.train.launch import alarm
from moe_layer.train.launch.restarting import restarting_if_memory_runs_out
from moe_layer.train.launch.world import Launch
from tests.ranks import free_port, posing_as_a_host, run_ranks
from tests.train.jobs import Job
from tests.train.launchers import PYTHON, Process


def rank_1_runs_out(next_peak_bytes, may_restart):
    alarm.start_again = lambda ceilings: print(f"again with {ceilings}", flush=True) or os._exit(0)
    launch = Launch(may_restart=may_restart)
    try:
        with (
            launch.join("cpu", timedelta(seconds=1)) as world,
            restarting_if_memory_runs_out(Path("run"), next_peak_bytes),
        ):
            if world.rank == 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            time.sleep(600)  # as if it waited for its GPU
    except JobError as error:
        launch.print_once(f"error: {error}")


@pytest.mark.parametrize(
    ("next_peak_bytes", "may_restart"),
    [(5, True), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((None, True), (5, False)))],
)
def test_all_ranks_start_again_or_else_the_user_sees_the_error(next_peak_bytes, may_restart, capsys):
    run_ranks(rank_1_runs_out, 2, next_peak_bytes, may_restart, init_group=False, check=False, timeout=30)
    output, restarts = capsys.readouterr().out, bool(next_peak_bytes and may_restart)
    assert output.count('again with {"run": 5}') == 2 * restarts
    assert len(re.findall("error: rank 1 on .*: out of memory", output)) == (not restarts)


# On a CPU the job is told that it has GPUs. Rank 1 has less room than any plan without recomputation needs.
WRONG_PLAN = """
import os, torch
from moe_layer.step.layers import Layers
from moe_layer.train import cli
from moe_layer.train.launch import world
from moe_layer.train.planning import search

search._AS_QUICK = 1  # or a tiny model would get the smallest plan at once
if not torch.cuda.is_available():
    world.least_gpu_bytes = lambda devices: 2**35
run, calls = Layers.run, []

def run_out_in_the_second_step(layers, *args):
    calls.append(None)
    if os.environ["RANK"] == "1" and layers.recompute == "none" and len(calls) == 4:
        raise torch.OutOfMemoryError("CUDA out of memory")
    return run(layers, *args)

Layers.run = run_out_in_the_second_step
raise SystemExit(cli.main())
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu) if torch.cuda.is_available() else "cpu"]
)
def test_a_wrong_plan_on_one_rank_of_two_ends_with_the_right_losses(tmp_path, device):
    settings = ("parallel.ep=2", "model.config.num_hidden_layers=2", "model.config.head_dim=16", "checkpoint.every=1")
    settings += ("train.micro_batch_size=4", "train.precision=fp32", "train.compile=false", "train.cuda_graphs=false")
    job, unbroken = (Job(tmp_path / name, *settings, f"train.device={device}") for name in ("run", "unbroken"))
    (script := tmp_path / "train.py").write_text(WRONG_PLAN)
    meeting = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": "2",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    with ExitStack() as stack:
        ranks = []
        for rank in range(2):
            own = {"RANK": str(rank), **meeting, **(posing_as_a_host(rank) if device == "cuda" else {})}
            ranks.append(
                stack.enter_context(Process([*PYTHON, script, *job.settings], tmp_path / f"{rank}.log", **own))
            )
        first, second = (rank.finish() for rank in ranks)
    assert "ran out of GPU memory. Starting again" in second
    assert "error" not in first + second
    before, after = re.findall(r"Plan: .*train.recompute=(\w+)", first)
    assert before == "none" != after
    unbroken.run("train.recompute=none", ranks=2, device=device)
    assert job.metric("step") == [1, 2, 3]
    assert job.metric("loss") == pytest.approx(unbroken.metric("loss"), rel=1e-5)
