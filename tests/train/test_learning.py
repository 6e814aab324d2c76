"""Whole runs on the default text, side by side: `small` through the kernels on a GPU, and `tiny` on the CPU."""

from collections import namedtuple
from contextlib import ExitStack
from statistics import fmean

import pytest
import torch

from tests.cases import HOPPER, needs_hopper
from tests.ranks import free_port
from tests.train.launchers import PYTHON, TRAIN, Process, metric, torchrun

# On one worker, since each would start all the runs again.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600), pytest.mark.xdist_group("learning")]

ON_GPU = torch.cuda.is_available()
# Step by step, runs can be compared only at first: bf16's rounding grows tenfold in every six steps or so.
STEPS, FEW = (400, 15) if ON_GPU else (200, 10)
COMMON = (
    f"model={'small' if ON_GPU else 'tiny'}",
    f"train.steps={STEPS}",
    f"optimizer.schedule_steps={STEPS}",
    f"train.eval_every={STEPS // 4}",
    "checkpoint.every=0",
    "moe=none",
)
SHORT = (f"train.steps={FEW}", "train.eval_every=0")
RUNS = {
    "unbalanced": (1,),
    "load_loss": (1, "moe=load_loss"),
    "loss_free": (1, "moe=loss_free"),
    "recomputed": (1, *SHORT, "train.recompute=all"),
    "two_ranks": (2, *SHORT, "parallel.ep=2", f"checkpoint.every={FEW}"),
}
# Rounding alone moves one seed of `tiny` by up to 4%.
SEEDS = range(3 if ON_GPU else 9)
# As in docs/training.md, over the last 50 steps. The text is that of the Python that runs the job, which moves the
# training loss by up to 3%, and the loss on its few held-out documents by 8%.
Result = namedtuple("Result", "loss imbalance")
if ON_GPU:
    REPORTED = {"unbalanced": Result(1.051, 4.62), "load_loss": Result(1.015, 1.32), "loss_free": Result(1.025, 1.47)}
else:
    REPORTED = {"unbalanced": Result(2.106, 3.08), "load_loss": Result(2.094, 1.28), "loss_free": Result(2.103, 1.43)}
RUNS["default"] = (1, "moe=load_loss", f"train.seed={','.join(map(str, SEEDS))}", "--multirun")
RUNS["lean"] = (*RUNS["default"], "optimizer.precision=lean")
if HOPPER:
    RUNS["fp8"] = (*RUNS["default"], "moe.fp8=true")
if ON_GPU:
    RUNS |= {"torch": (1, *SHORT, "moe.backend=torch"), "portable": (1, *SHORT, "moe.backend=triton")}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Each run's folder, once it has finished. One that fails does not hide the others' results."""
    folder = tmp_path_factory.mktemp("runs", numbered=False)

    def start(name, ranks, *settings):
        launcher = PYTHON if ranks == 1 else torchrun(ranks, free_port())
        paths = (f"run.dir={folder / name}", f"data.cache_dir={folder / 'cache'}")
        command = [*launcher, TRAIN, *COMMON, *settings, *paths]
        return stack.enter_context(Process(command, folder / f"{name}.log", OMP_NUM_THREADS="1"))

    def finished(name, *relaunch):
        processes[name].finish()
        if relaunch:
            start(name, *relaunch).finish()
        return folder / name

    with ExitStack() as stack:
        processes = {name: start(name, *launch) for name, launch in RUNS.items()}
        yield finished


def held_out_losses(run):
    return [loss for loss in metric(run, "eval_loss") if loss is not None]


@pytest.mark.parametrize("name", [name for name in ("recomputed", "two_ranks", "torch", "portable") if name in RUNS])
def test_every_way_to_run_follows_the_default_one(runs, name):
    got, want = metric(runs(name), "loss")[:FEW], metric(runs("unbalanced"), "loss")[:FEW]
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(got, want, strict=True))
    print(f"{name}: loss {got[0]:.4f} to {got[-1]:.4f}, at most {gap:.1e} from the default's")
    assert gap < (0.01 if ON_GPU else 1e-5)  # bf16 and fp32


@pytest.mark.parametrize("name", ["unbalanced", "load_loss", "loss_free"])
def test_the_held_out_loss_falls(runs, name):
    losses = held_out_losses(runs(name))
    print(f"{name}: held-out loss", *(f"{loss:.3f}" for loss in losses))
    assert len(losses) == 4
    assert losses == sorted(losses, reverse=True)
    assert not any(metric(runs(name), "skipped"))
    assert fmean(metric(runs(name), "loss")[-50:]) < 1.04 * REPORTED[name].loss


@pytest.mark.parametrize("cheaper", ["lean", pytest.param("fp8", marks=needs_hopper)])
def test_fewer_bits_learn_as_well(runs, cheaper):
    """On average, because two bf16 runs of one seed can end more than 1% apart."""

    def by_seed(kind):
        return [runs(kind) / f"train.seed={seed}" for seed in SEEDS]

    def mean_losses(kind):
        return [fmean(losses) for losses in zip(*map(held_out_losses, by_seed(kind)), strict=True)]

    got, want = mean_losses(cheaper), mean_losses("default")
    print(
        f"{cheaper}: held-out loss",
        *(f"{ours:.3f} ({ours / theirs - 1:+.2%})" for ours, theirs in zip(got, want, strict=True)),
    )
    lowest = 0.95 if ON_GPU else 0.99  # The seeds of `small` end 7% apart, so three of them can be lucky.
    assert all(lowest < ours / theirs < 1.01 for ours, theirs in zip(got[2:], want[2:], strict=True))
    assert not any(any(metric(run, "skipped")) for run in by_seed(cheaper))


@pytest.mark.parametrize("name", ["load_loss", "loss_free"])
def test_balancing_lowers_the_imbalance(runs, name):
    ours, without = (fmean(metric(runs(each), "routing/imbalance")[-50:]) for each in (name, "unbalanced"))
    print(f"{name}: imbalance {ours:.2f} over the last 50 steps, and {without:.2f} without")
    assert ours < min(1.15 * REPORTED[name].imbalance, (0.8 if ON_GPU else 0.9) * without)


def test_one_rank_resumes_what_two_saved(runs):
    got = metric(runs("two_ranks", 1, *SHORT, f"train.steps={FEW + 3}"), "loss")[FEW:]
    assert got == pytest.approx(metric(runs("unbalanced"), "loss")[FEW : FEW + 3], rel=0.01 if ON_GPU else 1e-5)
