"""A command goes on with the run that the user means: what it keeps, its branches, its milestones and its sweeps."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from moe_layer.cli import main
from moe_layer.train.loop import Loop
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.config import DEFAULTS, CheckpointConfig, Config, by_key, changed
from moe_layer.train.settings.sweep import sweep_in
from tests.spies import before
from tests.train.jobs import Job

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


def test_a_cooldown_changes_only_what_is_typed_and_finds_its_own_folder(trunk, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path / "unused")
    job.settings = (f"run.branch_from={step_3_of(trunk)}", "optimizer.schedule=wsd", "optimizer.decay_fraction=0.5")
    job.run("train.steps=6")
    assert "already at step 6" in job.run("train.steps=6", "checkpoint.keep=7")[0].output
    (job.folder,) = Path("runs").iterdir()
    assert job.metric("lr") == pytest.approx([0.007, 0.004, 0.001])
    assert job.metric("loss")[0] == pytest.approx(trunk.metric("loss")[3], rel=1e-2)  # Jitter depends on the rank.


def test_a_branch_of_adapters_finds_its_trunks_frozen_weights(tmp_path):
    trunk = Job(tmp_path / "run", "lora=experts", "lora.rank=2", "checkpoint.every=1", "train.steps=4")
    trunk.run()
    branch = only(tmp_path / "branch", f"run.branch_from={step_3_of(trunk)}")
    branch.run()
    torch.testing.assert_close(branch.tensors(), trunk.tensors(), rtol=0, atol=0)
    branch.run("train.steps=5")
    assert main(["export", str(branch.folder), str(tmp_path / "out")]) == 0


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
