"""Starts the job as users do, in processes of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TRAIN = str(ROOT / "train.py")
PYTHON = (sys.executable,)


def torchrun(ranks, port, *options, python=sys.executable):
    address = ("--master-addr", "127.0.0.1", "--master-port", str(port), "--local-addr", "127.0.0.1")
    return (python, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address, *options)


class Process:
    """A command and all that it starts. Its output goes to `log`."""

    def __init__(self, command, log, *, cwd=ROOT, **environment):
        self.log = log
        with log.open("w") as file:
            self.child = subprocess.Popen(
                command, stdout=file, stderr=subprocess.STDOUT, cwd=cwd, env=os.environ | environment
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.child.poll() is None:
            for pid in [*self.workers(), self.child.pid]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            self.child.wait()

    def workers(self):
        listing = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True).stdout
        return [int(pid) for pid, parent in map(str.split, listing.splitlines()) if int(parent) == self.child.pid]

    def finish(self):
        assert self.child.wait() == 0, self.log.read_text()
        return self.log.read_text()

    def wait_until(self, condition):
        while not condition():
            assert self.child.poll() is None, self.log.read_text()
            time.sleep(0.002)


def metric(folder, name):
    """From whole lines only, since the job may be writing."""
    file = folder / "metrics.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [json.loads(line).get(name) for line in lines]
