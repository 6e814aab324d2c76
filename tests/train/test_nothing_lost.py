"""A job on a real cluster: other people's files, flipped bits, full disks, signals and slow nodes."""

import errno
import fcntl
import math
import os
import shutil
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from moe_layer.cli import main
from moe_layer.train import job as job_module
from moe_layer.train.checkpoint.files import find_checkpoint
from moe_layer.train.engines.engine import FSDPEngine
from moe_layer.train.loop import Loop
from moe_layer.train.run import lock
from tests.spies import before
from tests.train.jobs import Job, needs_deepspeed


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path / "run")


@pytest.mark.parametrize("name", ["config.yaml", "metrics.jsonl", "versions.json"])
def test_a_file_that_no_job_wrote_is_not_written_over(job, name):
    job.folder.mkdir()
    (job.folder / name).write_text("mine")
    assert f"would write over {job.folder / name}" in job.error()
    assert (job.folder / name).read_text() == "mine"


def test_one_flipped_bit_in_a_shard_stops_a_resume_and_an_export(job, tmp_path, capsys):
    job.run("train.steps=1")
    shard = find_checkpoint(job.folder) / "__0_0.distcp"
    content, weight = bytearray(shard.read_bytes()), job.weights()["model.lm_head.weight"].numpy().tobytes()
    content[content.index(weight) + 100] ^= 1
    shard.write_bytes(content)
    assert "is damaged" in job.error()
    with pytest.raises(SystemExit):
        main(["export", str(job.folder), str(tmp_path / "out")])
    assert "is damaged" in capsys.readouterr().err
    assert not list((tmp_path / "out").glob("*.safetensors"))


def test_what_a_killed_export_left_does_not_block_the_next(job, tmp_path):
    job.run("train.steps=1")
    (left := tmp_path / "out" / ".partial-abc").mkdir(parents=True)
    (left / "model.safetensors").write_bytes(b"half")
    assert main(["export", str(job.folder), str(tmp_path / "out")]) == 0
    assert not left.exists()


def in_step_2(action, found):
    before(Loop, "_train_step", lambda _, step: action() if step == 2 else None)


def hang_up(found, inherited=signal.SIG_DFL):
    signal.signal(signal.SIGHUP, inherited)  # however the tests themselves were started
    in_step_2(lambda: os.kill(os.getpid(), signal.SIGHUP), found)


def hang_up_under_nohup(found):
    hang_up(found, signal.SIG_IGN)


def warn_of_the_time_limit(found):
    in_step_2(lambda: os.kill(os.getpid(), signal.SIGUSR1), found)


def close_the_pipe(found):
    reader, writer = os.pipe()
    os.close(reader)
    in_step_2(lambda: setattr(sys.stdout, "_stream", open(writer, "w", 1)) or print("anything"), found)  # noqa: SIM115


@pytest.mark.parametrize("patch", [hang_up, warn_of_the_time_limit, close_the_pipe])
def test_what_would_end_the_process_saves_first_and_skips_the_evaluation(job, patch):
    job.run("train.steps=9", "train.eval_every=2", patch=patch)
    assert job.checkpoints() == ["step-00000002"]
    assert job.metric("eval_loss") == [None, None]


def test_a_job_under_nohup_outlives_its_terminal(job):
    job.run("train.steps=3", patch=hang_up_under_nohup)
    assert job.checkpoints() == ["step-00000003"]


def small_disk(found):
    shutil.disk_usage = lambda _: SimpleNamespace(free=1000)


def small_host(found):
    import psutil

    psutil.virtual_memory = lambda: SimpleNamespace(available=1000)


@pytest.mark.parametrize(("patch", "cause"), [(small_disk, "its disk has"), (small_host, "host memory")])
def test_room_for_checkpoints_is_checked_before_the_first_step(job, patch, cause):
    assert cause in job.error(patch=patch)
    assert not (job.folder / "metrics.jsonl").exists()
    assert "Warning: " in job.run("checkpoint.require_room=false", patch=patch)[0].output


def test_the_data_goes_on_where_it_was_when_the_batch_size_changes(job):
    job.run("train.steps=2")
    job.run("train.global_batch_size=4", "checkpoint.allow_changes=[train.global_batch_size]")
    first, second, third = job.metric("epoch")
    assert (second, third) == pytest.approx((2 * first, 2.5 * first))


def test_a_run_inside_its_data_folder_resumes(tmp_path):
    job = Job(tmp_path / "run", f"data.path={tmp_path}", f"data.cache_dir={tmp_path / 'cache'}")
    job.run("train.steps=2")
    assert "Resuming from" in job.run()[0].output


def no_finite_gradient_after_step_1(found):
    step = FSDPEngine.step
    FSDPEngine.step = lambda engine, lr: math.inf if found else found.append(step(engine, lr)) or found[0]


def test_saves_during_skipped_steps_keep_the_last_good_checkpoint(job):
    job.run("train.steps=5", "checkpoint.every=1", "checkpoint.keep=1", patch=no_finite_gradient_after_step_1)
    assert job.checkpoints() == ["step-00000001", "step-00000005"]


def slow_start_on_rank_1(found):
    before(job_module, "resolve", lambda *_: time.sleep(6 * dist.get_rank()))


def test_a_node_that_starts_slowly_is_waited_for(job):
    job.run("parallel.timeout=3", "train.steps=1", ranks=2, patch=slow_start_on_rank_1)
    assert job.checkpoints() == ["step-00000001"]


def no_flock(found):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    fcntl.flock = unsupported


def without_locks_or_patience(found):
    no_flock(found)
    lock._BEAT_SECONDS, lock._SILENCE_SECONDS = 0.05, 1


def test_where_locks_do_not_reach_a_living_job_keeps_its_folder_and_a_dead_one_does_not(job, monkeypatch):
    job.run("train.steps=1")  # fills the token cache
    monkeypatch.setattr(lock, "_BEAT_SECONDS", 0.05)
    with lock._heartbeat(job.folder / ".heartbeat", has_lock=False):
        assert "is in use by another job" in job.error(patch=without_locks_or_patience)
    (job.folder / ".heartbeat").write_text("another-node 1")
    job.run(patch=without_locks_or_patience)
    assert job.metric("step") == [1, 2, 3]


@needs_deepspeed
@pytest.mark.slow
def test_zero_offload_trains_as_zero_does(tmp_path):
    plain, offloaded = (Job(tmp_path / name, "engine=deepspeed", "parallel.ep=2") for name in ("plain", "offloaded"))
    plain.run(ranks=2)
    offloaded.run("engine.config.zero_optimization.offload_optimizer.device=cpu", ranks=2, hydra=True)
    assert offloaded.metric("loss") == pytest.approx(plain.metric("loss"), rel=1e-5)


def test_epochs_set_the_steps_and_no_steps_only_evaluate(job):
    job.run("train.epochs=0.05", "train.eval_every=100")
    assert job.metric("epoch")[-2] < 0.05 <= job.metric("epoch")[-1]
    files = {path: path.stat().st_mtime_ns for path in job.folder.rglob("*")}
    assert f"Held-out loss {job.metric('eval_loss')[-1]:.6f}" in job.run("train.steps=0")[0].output
    assert {path: path.stat().st_mtime_ns for path in job.folder.rglob("*")} == files
