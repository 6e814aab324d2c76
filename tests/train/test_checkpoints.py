import errno
import json
import os
import pickle
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from filelock import FileLock

from moe_layer.parallel import global_state_dict, local_part
from moe_layer.parallel.checkpoint.manifest import write_checksums
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.parallel.checkpoint.writer import CheckpointWriter
from moe_layer.train.checkpoint.files import find_checkpoint
from moe_layer.train.loop import Loop
from tests.ranks import Failure
from tests.spies import before
from tests.train.jobs import ENGINES, ENGINES_IF_SLOW, Job, needs_deepspeed, slow_deepspeed

STATEFUL = ("moe.bias_update_rate=0.01", "moe.aux_loss_weight=0.1", "moe.aux_loss_scope=global_batch")
RANDOM = ("moe.jitter=0.1", "model.config.attention_dropout=0.1")


@pytest.mark.parametrize(
    "settings",
    [
        "engine=fsdp",
        pytest.param("engine=deepspeed engine.zero_stage=0", marks=slow_deepspeed),
        pytest.param("engine=deepspeed engine.zero_stage=1 train.precision=bf16", marks=needs_deepspeed),
        pytest.param("engine=deepspeed engine.zero_stage=2", marks=slow_deepspeed),
    ],
)
def test_three_steps_and_three_equal_six(tmp_path, settings):
    common = (*STATEFUL, *RANDOM, "parallel.ep=2", "train.steps=6", *settings.split())
    whole, parts = Job(tmp_path / "whole", *common), Job(tmp_path / "parts", *common, "train.eval_every=3")
    whole.run(ranks=2)
    parts.run("train.steps=3", ranks=2)
    parts.run(ranks=2)

    for name in ("step", "loss", "grad_norm", "lr", "tokens", "epoch"):
        assert parts.metric(name) == whole.metric(name)
    torch.testing.assert_close(parts.tensors(), whole.tensors(), rtol=0, atol=0)
    assert whole.tensors()["model.model.layers.1.mlp.gate.selection_bias"].any()


def test_fsdp_goes_on_in_any_layout(tmp_path):
    whole, parts = (Job(tmp_path / name, *STATEFUL, "optimizer.eps=1e-3") for name in ("whole", "parts"))
    whole.run("train.steps=4")
    for step, (ranks, ep) in enumerate([(2, 2), (4, 2), (1, 1), (2, 1)], 1):
        parts.run(f"train.steps={step}", f"parallel.ep={ep}", ranks=ranks)
    assert parts.metric("loss") == pytest.approx(whole.metric("loss"), rel=1e-6)
    torch.testing.assert_close(parts.tensors(), whole.tensors(), rtol=0, atol=1e-5)


def expert_tensors(engine):
    state = global_state_dict(engine.model) | engine.optimizer_state()
    return {key: local_part(tensor) for key, tensor in state.items() if ".experts." in key and tensor.ndim == 3}


def fill_expert_i_with_i(found):
    def fill(loop, *_, **__):
        for local, region in expert_tensors(loop.engine).values():
            local.copy_(torch.arange(4)[region[0], None, None])

    before(Loop, "_save", fill)


def report_experts(found):
    def report(loop, *_):
        found.extend(
            (key, local.flatten(1).unique(dim=1).tolist()) for key, (local, _) in expert_tensors(loop.engine).items()
        )

    Loop.run = report


def assert_experts_in_place(outcomes, ep, *, moments):
    for rank, outcome in enumerate(outcomes):
        found = {key: values for key, values in outcome.found if moments or "exp_avg" not in key}
        assert len(found) == (12 if moments else 4)
        assert all(values == [[i] for i in range(rank * 4 // ep, (rank + 1) * 4 // ep)] for values in found.values())


def test_experts_and_their_moments_are_saved_by_global_number(tmp_path):
    job = Job(tmp_path / "run")
    job.run("train.steps=1", "parallel.ep=2", ranks=2, patch=fill_expert_i_with_i)
    for ep in (1, 4):
        assert_experts_in_place(job.run(f"parallel.ep={ep}", ranks=ep, patch=report_experts), ep, moments=True)


@needs_deepspeed
def test_deepspeeds_weights_load_anywhere_and_its_optimizer_state_is_refused(tmp_path):
    job = Job(tmp_path / "run", "engine=deepspeed")
    job.run("train.steps=1", "parallel.ep=2", ranks=2, patch=fill_expert_i_with_i)
    line = job.error()
    assert "parallel.ep was 2 and is 1; ranks was 2 and is 1" in line
    assert f"model={job.folder}" in line
    for engine, ep in (("fsdp", 1), ("deepspeed", 4)):
        new = Job(tmp_path / engine, f"engine={engine}", f"parallel.ep={ep}", model=[f"model={job.folder}"])
        assert_experts_in_place(new.run(ranks=ep, patch=report_experts), ep, moments=False)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("finished") / "run", *STATEFUL, "checkpoint.every=1")
    job.run("parallel.ep=2", "train.eval_every=3", ranks=2)
    return job


@pytest.fixture
def job(tmp_path, finished):
    """A copy of a run that saved at steps 1, 2 and 3."""
    shutil.copytree(finished.folder, tmp_path / "run")
    return Job(tmp_path / "run", *STATEFUL, "train.steps=4")


@pytest.mark.parametrize("engine", ENGINES)
def test_a_new_run_starts_from_another_runs_weights_and_bias(tmp_path, finished, engine):
    new = Job(
        tmp_path / "new", f"engine={engine}", "optimizer.lr=0", "train.steps=1", model=[f"model={finished.folder}"]
    )
    new.run("moe.bias_update_rate=0", "moe.aux_loss_weight=0", "train.eval_every=1")
    assert new.metric("eval_loss")[0] == pytest.approx(finished.metric("eval_loss")[-1], rel=1e-6)
    expected = {key: tensor for key, tensor in finished.weights().items() if not key.endswith("global_load")}
    torch.testing.assert_close(new.weights(), expected, rtol=0, atol=0)


def test_only_the_last_checkpoints_are_kept(finished):
    assert finished.checkpoints() == ["step-00000002", "step-00000003"]


def test_contradicting_settings_are_refused_by_name_and_nothing_is_touched(job):
    files = {path: path.read_bytes() for path in job.folder.rglob("*") if path.is_file()}
    line = job.error("moe.top_k=1", "train.seed=5", "model.config.num_hidden_layers=3", ranks=2)
    for change in ("moe.top_k was None and is 1", "train.seed was 0 and is 5", "num_hidden_layers was 2 and is 3"):
        assert change in line
    assert files == {path: path.read_bytes() for path in job.folder.rglob("*") if path.is_file()}


def test_data_may_move_but_not_change(job):
    job.text.write_text(job.text.read_text().replace("Assignment", "Assignmend"))  # its path is new already
    assert "the tokens of data.* have changed" in job.error()
    job.text.write_text(job.text.read_text().replace("Assignmend", "Assignment"))
    job.run()
    assert job.metric("step") == [1, 2, 3, 4]


def test_a_missing_shard_is_named_and_the_checkpoint_before_can_be_used(job):
    newest = find_checkpoint(job.folder)
    (newest / "__1_0.distcp").unlink()
    line = job.error(ranks=2)
    assert "__1_0.distcp is missing" in line
    assert "resume from step-00000002" in line
    losses = job.metric("loss")
    newest.rename(job.folder / "broken")
    job.run()
    assert job.metric("loss")[:3] == pytest.approx(losses, rel=1e-6)


def test_a_shard_of_garbage_is_an_error(job):
    shard = find_checkpoint(job.folder) / "__0_0.distcp"
    shard.write_bytes(bytes(shard.stat().st_size))
    assert "__0_0.distcp is not the one that was saved" in job.error()


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("__0_0.distcp", lambda data: data[:-1], "__0_0.distcp is cut short"),
        (".metadata", lambda data: data[:100], ".metadata differs from its checksum"),
        ("checkpoint.json", lambda data: data[:100], "checkpoint.json cannot be read"),
        ("checkpoint.json", lambda data: json.dumps({"format": 99}).encode(), "upgrade moe_layer"),
    ],
)
def test_damaged_and_newer_files_are_named(job, name, damage, message):
    file = find_checkpoint(job.folder) / name
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        CheckpointReader(file.parent)


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_checkpoint_cannot_run_code(job, tmp_path):
    folder, evidence = find_checkpoint(job.folder), tmp_path / "evidence"
    (folder / ".metadata").write_bytes(pickle.dumps(MakesFolder(evidence)))
    write_checksums(folder)
    assert "mkdir, which is not plain data" in job.error()

    shutil.rmtree(folder)
    torch.distributed.checkpoint.save({"model.x": MakesFolder(evidence)}, checkpoint_id=folder, no_dist=True)
    (folder / "checkpoint.json").write_text('{"format": 1}')
    with pytest.raises(ValueError, match=r"model\.x is not a tensor"):
        CheckpointReader(folder)
    assert not evidence.exists()


def die_in_the_second_save(found):
    def die(writer, *_):
        if Path(writer.path).name.endswith("00000002") and dist.get_rank() == 0:
            os.kill(os.getpid(), signal.SIGKILL)

    before(CheckpointWriter, "finish", lambda writer, **_: die(writer))


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_a_job_killed_while_saving_resumes_from_the_last_whole_checkpoint(tmp_path, finished, engine):
    job = Job(tmp_path / "run", *STATEFUL, "checkpoint.every=1", "parallel.ep=2", f"engine={engine}")
    assert job.launch(ranks=2, patch=die_in_the_second_save)[0] == Failure("died", "exit code -9")
    unfinished, whole = job.checkpoints()
    assert (unfinished.startswith(".unfinished"), whole) == (True, "step-00000001")

    assert "step-00000001" in job.run(ranks=2)[0].output
    assert job.metric("loss") == pytest.approx(finished.metric("loss"), rel=1e-5)
    assert job.checkpoints() == ["step-00000002", "step-00000003"]


def fill_the_disk_of_rank_1(found):
    def fail(*_):
        if dist.get_rank() == 1:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before(CheckpointWriter, "write_data", fail)


def test_a_failed_save_stops_the_job_and_keeps_the_earlier_checkpoints(job):
    assert "on rank 1, [Errno 28] No space left" in job.error(ranks=2, patch=fill_the_disk_of_rank_1)
    assert find_checkpoint(job.folder).name == "step-00000003"
    assert job.checkpoints()[-2:] == ["step-00000002", "step-00000003"]


def terminate_rank_1_in_step_2(found):
    def terminate(loop, step):
        if (step, dist.get_rank()) == (2, 1):
            os.kill(os.getpid(), signal.SIGTERM)

    before(Loop, "_train_step", terminate)


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_sigterm_on_one_rank_saves_and_stops_all_at_that_step(tmp_path, engine):
    job = Job(tmp_path / "run", "parallel.ep=2", "checkpoint.every=0", f"engine={engine}")
    job.run(ranks=2, patch=terminate_rank_1_in_step_2)
    assert (job.metric("step"), job.checkpoints()) == ([1, 2], ["step-00000002"])


def start_a_second_job_in_step_2(found):
    def intrude(loop, step):
        if step == 2:
            with pytest.raises(TimeoutError):
                FileLock(loop.run_dir / ".lock").acquire(timeout=0)
            found.append("refused")

    before(Loop, "_train_step", intrude)


def test_a_run_folder_in_use_is_refused(tmp_path):
    job = Job(tmp_path / "run")
    assert job.run(patch=start_a_second_job_in_step_2)[0].found == ["refused"]
    with FileLock(job.folder / ".lock"):
        assert "is in use by another job" in job.error("train.steps=4", ranks=2)
    assert job.metric("step") == [1, 2, 3]
