"""A command goes on with the run that the user means: what it keeps, its branches, its milestones and its sweeps."""

import json
import math
import os
import shutil
import signal
import threading
import time
import weakref
from concurrent.futures import Future
from pathlib import Path

import pytest
import torch

from moe_layer.cli import main
from moe_layer.train import job as job_module
from moe_layer.train.engines.fsdp import FSDPEngine
from moe_layer.train.loop import Loop
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.config import DEFAULTS, CheckpointConfig, Config, by_key, changed
from moe_layer.train.settings.sweep import sweep_in
from tests.spies import before
from tests.train.jobs import Job, slow_deepspeed

UNUSUAL = (
    *("moe=loss_free", "moe.jitter=0.1", "optimizer.max_grad_norm=null", "optimizer.lr=0.01", "train.seed=3"),
    *("checkpoint.every=1", "checkpoint.keep=100", "train.steps=5", "parallel.ep=2", "parallel.rebalance_every=2"),
)


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("trunk") / "run", *UNUSUAL)
    job.run(ranks=2)
    return job


def only(folder, *settings):
    """A job whose command line has nothing but these settings."""
    job = Job(folder)
    job.settings = (f"run.dir={folder}", *settings)
    return job


def step_3_of(job):
    return job.folder / "checkpoints" / "step-00000003"


@pytest.mark.parametrize("line", ["", "model=small moe=load_loss lora=experts engine=deepspeed", "model=owner/name"])
def test_every_key_that_is_not_typed_keeps_the_runs_value(line):
    command = parse([*line.split(), "train.seed=1"])
    earlier = changed(Config(), {key: f"the run's {key}" for key in DEFAULTS} | command.typed_values())
    earlier = changed(earlier, {"train.seed": 0})
    presets = {group: preset.name for group, preset in command.presets.items()}
    assert by_key(command.over(earlier, presets)) == by_key(earlier) | {"train.seed": 1}


def test_another_preset_is_typed_for_what_it_stands_for_and_a_key_replaces_its_rivals():
    earlier = parse(["model=small", "data.dataset=a/b", "train.epochs=2", "optimizer.lr=0.5"]).for_a_new_run()
    now = parse(["model=tiny", "moe=loss_free", "data.path=x", "train.steps=7"]).over(earlier, {"model": "small"})
    assert (now.model.config["hidden_size"], now.optimizer.lr, now.train.seq_len) == (128, 0.5, 512)
    assert (now.moe.aux_loss_weight, now.moe.bias_update_rate) == (None, 0.001)
    assert (now.data.dataset, now.train.epochs) == (None, None)


def test_its_folder_alone_resumes_a_run_as_it_was_and_deletes_nothing(trunk, tmp_path):
    shutil.copytree(trunk.folder, tmp_path / "moved", ignore=shutil.ignore_patterns("step-0000000[45]"))
    job = only(tmp_path / "moved")
    output = job.run(ranks=2, hydra=True)[0].output
    assert "Kept from the run: " in output
    assert job.config() | {"run": None} == trunk.config() | {"run": None}
    assert job.checkpoints() == trunk.checkpoints()
    torch.testing.assert_close(job.tensors(), trunk.tensors(), rtol=0, atol=0)

    assert "parallel.ep=1 parallel.rebalance_every=null" in " ".join(job.run("train.steps=6")[0].output.split())
    assert len(job.checkpoints()) == 6


def test_a_branch_with_nothing_changed_has_its_trunks_losses_and_resumes_itself(trunk, tmp_path):
    files = {path: path.stat().st_mtime_ns for path in trunk.folder.rglob("*")}
    branch = only(tmp_path / "branch", f"run.branch_from={step_3_of(trunk)}")
    assert "Branching from" in branch.run("train.steps=4", ranks=2)[0].output
    assert "Resuming from" in branch.run("train.steps=5", ranks=2)[0].output
    for name in ("step", "loss", "grad_norm", "lr", "epoch"):
        assert branch.metric(name) == trunk.metric(name)[3:]
    torch.testing.assert_close(branch.tensors(), trunk.tensors(), rtol=0, atol=0)
    assert {path: path.stat().st_mtime_ns for path in trunk.folder.rglob("*")} == files


@pytest.mark.slow
def test_a_cooldown_changes_only_what_is_typed_and_finds_its_own_folder(trunk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path / "unused")
    job.settings = (f"run.branch_from={step_3_of(trunk)}", "optimizer.schedule=wsd", "optimizer.decay_fraction=0.5")
    job.run("train.steps=6")
    assert "already at step 6" in job.run("train.steps=6", "checkpoint.keep=7")[0].output
    (job.folder,) = Path("runs").iterdir()
    assert job.metric("lr") == pytest.approx([0.007, 0.004, 0.001])
    assert job.metric("loss")[0] == pytest.approx(trunk.metric("loss")[3], rel=1e-2)  # Jitter depends on the rank.


@pytest.mark.slow
def test_a_branch_of_adapters_finds_its_trunks_frozen_weights(tmp_path):
    trunk = Job(tmp_path / "run", "lora=experts", "lora.rank=2", "checkpoint.every=1", "train.steps=4")
    trunk.run()
    branch = only(tmp_path / "branch", f"run.branch_from={step_3_of(trunk)}")
    branch.run()
    torch.testing.assert_close(branch.tensors(), trunk.tensors(), rtol=0, atol=0)
    branch.run("train.steps=5")
    assert main(["export", str(branch.folder), str(tmp_path / "out")]) == 0


def test_epochs_count_from_where_the_data_changed(tmp_path):
    job = Job(tmp_path / "run", "data.eval_fraction=0")
    job.run()
    (tmp_path / "new.txt").write_text("".join(f"line {n:04d} ".ljust(31, "b") + "\n" for n in range(24)))
    job.settings = (f"run.dir={job.folder}",)
    job.run(f"data.path={tmp_path / 'new.txt'}", "train.epochs=1", "checkpoint.allow_changes=[data]")
    assert job.metric("epoch")[3:] == pytest.approx([1 / 3, 2 / 3, 1])


def test_milestones_are_saved_and_outlast_other_settings(tmp_path):
    job = Job(tmp_path / "run", "checkpoint.every=2", "checkpoint.keep=1")
    job.run("checkpoint.keep_every=3", "train.steps=7")
    job.run("checkpoint.keep_every=0", "train.steps=10")
    assert [int(name.removeprefix("step-")) for name in job.checkpoints()] == [3, 6, 10]


@pytest.mark.parametrize(("every", "keep_every"), [(0, 0), (2, 0), (0, 3), (2, 3), (2, 4), (50, 7)])
def test_the_room_that_is_asked_for_is_enough_and_little_more(every, keep_every):
    settings = CheckpointConfig(every=every, keep=2, keep_every=keep_every)
    for last in range(1, 30):
        on_disk, most = [], 0
        for step in (step for step in range(1, last + 1) if settings.is_due(step, last)):
            most = max(most, len(on_disk) + 1)
            on_disk = [*(each for each in on_disk[:-1] if settings.is_milestone(each)), *on_disk[-1:], step]
        assert most <= settings.most_on_disk(1, last) <= most + 2


def test_a_sweep_takes_hydras_forms_and_keeps_text_as_it_was_typed():
    assert sweep_in(["train.seed=1,2"]) is None
    sweep = sweep_in(
        ["-m", "train.seed=range(2)", "data.subset=3.10,'a,b'", "optimizer.betas=[0.8,0.9]", "--cfg", "job"]
    )
    assert sweep.shared == ["optimizer.betas=[0.8,0.9]", "--cfg", "job"]
    assert [" ".join(own) for own in sweep.runs.values()] == [
        f"train.seed={seed} data.subset={subset}" for seed in (0, 1) for subset in ("3.10", "'a,b'")
    ]
    assert list(sweep_in(["-m", "data.path=../a,../b"]).runs) == ["data.path=..%2Fa", "data.path=..%2Fb"]


def diverge_at_a_high_rate(found):
    step = FSDPEngine.step
    FSDPEngine.step = lambda engine, lr: math.inf if lr > 1 else step(engine, lr)


@pytest.mark.slow
def test_each_run_of_a_sweep_is_the_run_that_it_would_be_alone_even_after_one_diverges(tmp_path, capsys):
    alone = Job(tmp_path / "alone", "parallel.ep=2", "optimizer.lr=0.02")
    alone.run(ranks=2)
    sweep = Job(tmp_path / "sweep", "parallel.ep=2", "train.max_skipped_steps=2", "-m", "optimizer.lr=0.01,9,0.02")
    assert "1 of 3 runs diverged" in sweep.error(ranks=2, hydra=True, patch=diverge_at_a_high_rate)
    first, _, last = folders = [sweep.folder / f"optimizer.lr={rate}" for rate in ("0.01", "9", "0.02")]
    assert sorted(sweep.folder.iterdir()) == sorted(folders)
    losses = [[json.loads(line)["loss"] for line in (each / "metrics.jsonl").open()] for each in (first, last)]
    assert losses[0] != losses[1] == alone.metric("loss")


def terminate_in_step_2(found):
    before(Loop, "_train_step", lambda _, step: step == 2 and os.kill(os.getpid(), signal.SIGTERM))


@pytest.mark.slow
def test_a_signal_stops_a_whole_sweep_and_the_same_command_finishes_it(tmp_path):
    sweep = Job(tmp_path / "sweep", "--multirun", "train.seed=1,2")
    sweep.run(hydra=True, patch=terminate_in_step_2)
    assert [path.name for path in sweep.folder.iterdir()] == ["train.seed=1"]
    report = sweep.run(hydra=True)[0].output.split("moe-layer ")[-1].split()
    assert [Job(folder).metric("step") for folder in sweep.folder.glob("train.seed=*")] == [[1, 2, 3]] * 2
    assert main([*report, "--output", str(tmp_path / "report.svg")]) == 0


def count_models_at_each_start(found):
    """Meanwhile the thread that saves is slow to end, as it is on a busy host."""
    models, set_result = weakref.WeakSet(), Future.set_result

    def linger(future, result):
        set_result(future, result)
        time.sleep(2 * threading.current_thread().name.startswith("checkpoint"))

    Future.set_result = linger
    before(Loop, "__post_init__", lambda loop: models.add(loop.engine.model))
    before(job_module, "run", lambda *_: found.append(len(models)))


@pytest.mark.parametrize(
    "settings",
    [
        "engine=fsdp",
        pytest.param("parallel.cp=2", marks=pytest.mark.slow),
        pytest.param("lora=experts", marks=pytest.mark.slow),
        pytest.param("engine=deepspeed", marks=slow_deepspeed),
        pytest.param("engine=deepspeed train.steps=0", marks=slow_deepspeed),
        pytest.param(
            "engine=deepspeed train.steps=4 optimizer.lr=1e30 train.max_skipped_steps=1", marks=slow_deepspeed
        ),
    ],
)
def test_a_sweeps_model_is_gone_before_the_next_is_built(tmp_path, settings):
    sweep = Job(tmp_path / "sweep", "train.steps=1", *settings.split(), "--multirun", "train.seed=1,2")
    outcomes = sweep.launch(ranks=2, hydra=True, patch=count_models_at_each_start)
    assert [outcome.found for outcome in outcomes] == [[0, 0]] * 2


def note_memory_at_each_start(found):
    before(job_module, "run", lambda *_: found.append(torch.cuda.memory_allocated()))


@pytest.mark.gpu
def test_on_a_gpu_each_run_of_a_sweep_compiles_afresh_and_gives_its_memory_back(tmp_path):
    wide = (
        "model.config.hidden_size=256",
        "model.config.head_dim=64",
        "moe.intermediate_size=1024",
        "train.seq_len=128",
    )
    sweep = Job(tmp_path / "sweep", *wide, "train.device=cuda", "train.steps=4", "-m", "train.eval_every=0,9,10")
    (outcome,) = sweep.run(hydra=True, device="cuda", patch=note_memory_at_each_start)
    first, *others = (Job(folder).metric("loss") for folder in sweep.folder.glob("train.*"))
    assert others == [pytest.approx(first, rel=1e-2)] * 2
    assert outcome.found[2] - outcome.found[1] < 40 * 2**20  # Its weights and their moments take 80 MiB.
