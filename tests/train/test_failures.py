"""Gradients that are not finite, ranks that go missing, memory that runs out, and layouts that cannot work."""

import math
import os
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist

from moe_layer.hf.fast.head import FastHead
from moe_layer.train.loop import Loop
from tests.ranks import Failure
from tests.spies import before
from tests.train.jobs import ENGINES, ENGINES_IF_SLOW, Job, needs_deepspeed, slow_deepspeed


def change_the_loss(change):
    """`change` gets the model and its summed loss, while FSDP2 still holds the head's weight."""
    fused = FastHead._fused

    def changed(head, *args):
        outputs = fused(head, *args)
        outputs.loss = change(head._model, outputs.loss)
        return outputs

    FastHead._fused = changed


def known_gradients(found):
    """The experts of the two ranks get gradients of norm 3 and 4, and the head 12. In step 2, rank 1's are infinite."""
    now = {}
    before(Loop, "_train_step", lambda loop, step: now.update(step=step, targets=loop.data.batch(step).targets))

    def loss(model, real):
        experts = model.model.layers[0].mlp.experts
        mine = math.inf if (now["step"], dist.get_rank()) == (2, 1) else 3 + dist.get_rank()
        chosen = 2 * mine * experts.placement.operand(experts.down_proj)[0, 0, 0] + 12 * model.lm_head.weight[0, 0]
        return 0 * real + chosen.float() * now["targets"] / 2

    change_the_loss(loss)


@pytest.mark.parametrize(
    "settings",
    [
        "engine=fsdp",
        *(pytest.param(f"engine=deepspeed engine.zero_stage={stage}", marks=slow_deepspeed) for stage in (0, 1, 2)),
        pytest.param("engine=deepspeed train.precision=bf16", marks=needs_deepspeed),
    ],
)
def test_the_norm_covers_all_ranks_and_an_infinite_one_skips_the_step(tmp_path, settings):
    job = Job(tmp_path / "run", "parallel.ep=2", "train.micro_batch_size=4", "moe=loss_free", *settings.split())
    job.run("checkpoint.every=1", "checkpoint.keep=3", ranks=2, patch=known_gradients)

    assert job.metric("grad_norm")[::2] == pytest.approx([13, 13], rel=1e-5)
    assert job.metric("skipped") == [0, 1, 0]
    torch.testing.assert_close(job.tensors(step=2), job.tensors(step=1), rtol=0, atol=0)
    assert not torch.equal(*(job.tensors(step)["model.lm_head.weight"] for step in (2, 3)))


def nan_except_in_steps_1_and_3(found):
    now = {}
    before(Loop, "_train_step", lambda loop, step: now.update(step=step))
    change_the_loss(lambda _, real: real * (1 if now["step"] in (1, 3) else math.nan))


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_a_run_of_skipped_steps_stops_the_job(tmp_path, engine):
    job = Job(tmp_path / "run", "train.steps=9", "train.max_skipped_steps=2", "parallel.ep=2", f"engine={engine}")
    assert "not finite in 2 steps in a row, up to step 5" in job.error(ranks=2, patch=nan_except_in_steps_1_and_3)
    assert job.metric("skipped") == [0, 1, 0, 1, 1]


def stall_rank_1(found):
    before(Loop, "_train_step", lambda loop, step: (step, dist.get_rank()) == (2, 1) and time.sleep(8))


def kill_rank_1(found):
    before(
        Loop, "_train_step", lambda _, step: (step, dist.get_rank()) == (2, 1) and os.kill(os.getpid(), signal.SIGKILL)
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("patch", [pytest.param(stall_rank_1, marks=pytest.mark.slow), kill_rank_1])
def test_a_missing_rank_is_an_error_and_not_a_hang(tmp_path, engine, patch):
    job = Job(tmp_path / "run", "parallel.ep=2", "parallel.timeout=5", f"engine={engine}")
    survivor, _ = job.launch(ranks=2, patch=patch)
    assert not isinstance(survivor, Failure), survivor
    assert survivor.status == 1
    assert "another rank died, or did not answer within parallel.timeout" in survivor.output
    assert ("5000ms" in survivor.output) == (patch is stall_rank_1)
    assert f"rank 1 on {socket.gethostname()} " in survivor.output


def ask_for_too_much_memory(found):
    before(FastHead, "_fused", lambda *_: torch.empty(2**60, dtype=torch.uint8))


def test_running_out_of_memory_names_the_settings_that_help(tmp_path):
    line = Job(tmp_path / "run").error(patch=ask_for_too_much_memory)
    for setting in ("out of memory", "train.micro_batch_size", "train.recompute", "parallel.ep"):
        assert setting in line


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("moe.num_experts=6 parallel.ep=4", "parallel.ep must be a divisor of moe.num_experts (6), got 4"),
        pytest.param("moe.num_experts=6 parallel.ep=4 engine=deepspeed", "moe.num_experts (6)", marks=slow_deepspeed),
        ("parallel.ep=3", "parallel.ep must be a divisor of the number of ranks (4), got 3"),
        ("moe.top_k=0", "moe.top_k must be an integer of at least 1, got 0"),
        ("moe.top_k=5", "moe.top_k must be at most moe.num_experts (4), got 5"),
        ("train.stepz=5", "there is no setting train.stepz; did you mean train.steps?"),
        ("data.path=nowhere.txt", "nowhere.txt"),
    ],
)
def test_all_ranks_exit_with_one_line_that_names_the_field(tmp_path, settings, message):
    assert message in Job(tmp_path / "run").error(*settings.split(), ranks=4, hydra="stepz" in settings)
