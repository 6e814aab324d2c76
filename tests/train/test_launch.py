"""The real launchers, real signals, and a real installation."""

import os
import random
import re
import shutil
import signal
import site
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch.distributed as dist

from moe_layer.parallel.checkpoint.writer import CheckpointWriter
from moe_layer.train.loop import Loop
from tests.ranks import free_port
from tests.spies import before
from tests.train.jobs import ENGINES, Job, needs_deepspeed
from tests.train.launchers import PYTHON, ROOT, TRAIN, Process, metric, torchrun

STATEFUL = ("moe=loss_free", "moe.jitter=0.1", "parallel.ep=2")


def uninterrupted(tmp_path, *settings):
    job = Job(tmp_path / "uninterrupted", *settings)
    job.run("checkpoint.every=0", ranks=2)
    return job.metric("loss")


@pytest.mark.slow
def test_two_nodes(tmp_path):
    job, port = Job(tmp_path / "run", *STATEFUL), free_port()

    def node(number):
        launcher = torchrun(1, port, "--nnodes", "2", "--node-rank", str(number))
        return Process([*launcher, TRAIN, *job.settings], tmp_path / f"node{number}.log")

    with node(0) as first, node(1) as second:
        assert "step 3/3" in first.finish()
        assert "step 3/3" not in second.finish()
    assert job.metric("loss") == pytest.approx(uninterrupted(tmp_path, *STATEFUL), rel=1e-6)
    assert job.checkpoints() == ["step-00000003"]


@pytest.mark.slow
@needs_deepspeed
def test_deepspeeds_launcher(tmp_path):
    job = Job(tmp_path / "run", *STATEFUL, "engine=deepspeed")
    address = ("--master_addr", "127.0.0.1", "--master_port", str(free_port()))
    launcher = (str(Path(sys.executable).with_name("deepspeed")), "--num_accelerators", "2", *address)
    with Process([*launcher, TRAIN, *job.settings], tmp_path / "log", DS_ACCELERATOR="cpu") as process:
        assert "deepspeed on 2 × cpu" in process.finish()
    assert job.metric("loss") == pytest.approx(uninterrupted(tmp_path, *STATEFUL), rel=1e-5)


@pytest.mark.slow
def test_a_config_error_under_torchrun_is_printed_once(tmp_path):
    with Process([*torchrun(2, free_port()), TRAIN, "parallel.ep=3"], tmp_path / "log") as process:
        assert process.child.wait() != 0
    output = process.log.read_text()
    assert output.count("error: parallel.ep must be") == 1
    assert "moe_layer/train/" not in output  # torchrun adds a traceback of its own


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_torchrun_restarts_a_job_whose_rank_died(tmp_path, engine):
    settings = (*STATEFUL, "train.steps=20", "checkpoint.every=2", f"engine={engine}")
    job = Job(tmp_path / "run", *settings)
    with Process([*torchrun(2, free_port(), "--max-restarts", "1"), TRAIN, *job.settings], tmp_path / "log") as process:
        process.wait_until(lambda: len(metric(job.folder, "step")) >= 5)
        os.kill(process.workers()[-1], signal.SIGKILL)
        assert "Resuming from" in process.finish()
    assert job.metric("loss") == pytest.approx(uninterrupted(tmp_path, *settings), rel=1e-6)


@pytest.mark.slow
def test_sigterm_to_torchrun_saves(tmp_path):
    job = Job(tmp_path / "run", *STATEFUL, "train.steps=100000", "checkpoint.every=0")
    with Process([*torchrun(2, free_port()), TRAIN, *job.settings], tmp_path / "log") as process:
        process.wait_until(lambda: metric(job.folder, "step"))
        process.child.terminate()
        process.child.wait()
    assert job.checkpoints() == [f"step-{job.metric('step')[-1]:08d}"]


def kill_at_random(found):
    """One rank is killed a random time after a step starts or, every other launch, after a save does."""
    launch = int(os.environ["LAUNCH"])
    draw = random.Random(launch)
    victim, calls, share = draw.randrange(2), draw.randint(2, 3), draw.random()
    starts = []

    def arm(*_):
        starts.append(time.monotonic())
        if len(starts) == calls and dist.get_rank() == victim:
            period = starts[-1] - starts[-2]
            threading.Timer(share * period / (8 if launch % 2 else 1), os.kill, (os.getpid(), signal.SIGKILL)).start()

    before(*((CheckpointWriter, "write_data") if launch % 2 else (Loop, "_train_step")), arm)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("engine", ENGINES)
def test_a_job_killed_at_twenty_random_moments_has_the_losses_of_one_that_was_not(tmp_path, monkeypatch, engine):
    settings = (*STATEFUL, "train.steps=100", "optimizer.schedule_steps=100", f"engine={engine}")
    job, in_a_save = Job(tmp_path / "run", *settings, "checkpoint.every=1"), 0
    for launch in range(20):
        monkeypatch.setenv("LAUNCH", str(launch))
        outcomes = job.launch(ranks=2, patch=kill_at_random)
        assert any(getattr(outcome, "kind", None) == "died" for outcome in outcomes), outcomes
        in_a_save += any(job.folder.glob("checkpoints/.unfinished-*"))
    assert "Resuming from" in job.run("checkpoint.every=100", ranks=2)[0].output
    assert in_a_save >= 3
    assert job.metric("step") == list(range(1, 101))
    assert job.metric("loss") == uninterrupted(tmp_path, *settings)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_trains_outside_the_checkout(tmp_path, source):
    """The dependencies are borrowed from this environment, without its editable moe_layer."""

    def run(*command, cwd=tmp_path):
        subprocess.run(command, cwd=cwd, check=True)

    clone, environment, home = tmp_path / "clone", tmp_path / "environment", tmp_path / "home"
    for name in ("moe_layer", "conf"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, clone)
    run(*PYTHON, "-m", "venv", str(environment))
    python = str(environment / "bin" / "python")
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", str(clone))
        (package,) = map(str, (tmp_path / "dist").glob("*.whl"))
    else:
        run("git", "init", "--quiet", cwd=clone)
        run("git", "add", ".", cwd=clone)
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-qm", "Test", cwd=clone)
        package = f"git+{clone.as_uri()}"
    run(python, "-m", "pip", "install", "--quiet", "--no-deps", package)
    shutil.rmtree(clone)
    (packages,) = environment.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    home.mkdir()
    own = {"cwd": home, "PYTHONPATH": "", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    with Process([python, "-c", "import moe_layer; print(moe_layer.__file__)"], tmp_path / "where", **own) as process:
        assert process.finish().startswith(str(packages))
    command = [*torchrun(2, free_port(), python=python), "-m", "moe_layer.train", "parallel.ep=2", "train.steps=5"]
    with Process(command, tmp_path / "log", **own) as process:
        folder = home / re.search(r"Writing to (.*)", process.finish())[1]
    losses = metric(folder, "loss")
    assert len(losses) == 5
    assert losses[-1] < losses[0]
    with Process(
        [str(environment / "bin" / "moe-layer"), "export", folder, "model"], tmp_path / "log", **own
    ) as process:
        process.finish()
    assert (home / "model" / "model.safetensors").exists()


@pytest.mark.slow
def test_three_nodes_resume_at_their_first_restart_after_one_rank_is_killed(tmp_path):
    settings = ("moe=loss_free", "moe.num_experts=6", "parallel.ep=3", "train.global_batch_size=6")
    settings += ("train.steps=30", "checkpoint.every=2")
    job, port = Job(tmp_path / "run", *settings), free_port()
    meeting = ("--nnodes", "3", "--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--max-restarts", "1")
    with ExitStack() as stack:
        command = [*torchrun(1, port, *meeting), TRAIN, *job.settings]
        nodes = [stack.enter_context(Process(command, tmp_path / f"node{number}.log")) for number in range(3)]
        nodes[0].wait_until(lambda: len(metric(job.folder, "step")) >= 5)
        (victim,) = nodes[1].workers()
        os.kill(victim, signal.SIGSTOP)
        time.sleep(1)  # until the others wait for it in a collective
        os.kill(victim, signal.SIGKILL)
        assert "".join(node.finish() for node in nodes).count("Resuming from") == 1
    unbroken = Job(tmp_path / "unbroken", *settings)
    unbroken.run("checkpoint.every=0", ranks=3)
    assert job.metric("loss") == pytest.approx(unbroken.metric("loss"), rel=1e-6)
