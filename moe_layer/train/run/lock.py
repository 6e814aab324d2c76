"""Keeps a second job out of `run.dir`, and finds out whether all nodes see the same one."""

import fcntl
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from moe_layer.train.errors import JobError
from moe_layer.train.launch.world import World

_LOCK_WAIT_SECONDS = 1  # for a job that is on its way out
_SIGHT_WAIT_SECONDS = 90  # NFS may remember for a minute that a folder was not there


@contextmanager
def locked(folder: Path, world: World) -> Iterator[list[str]]:
    """Gives a warning if the lock protects less than it should.

    Rank 0 holds it. The system releases it however the process ends, so none is ever stale.
    """
    path = folder / ".lock"

    def acquire() -> str | None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(open(path, "ab"))  # noqa: SIM115
        except OSError as error:
            raise ValueError(f"cannot write into run.dir {folder}: {error}") from error
        try:
            if not _lock(file, _LOCK_WAIT_SECONDS):
                raise ValueError(f"run.dir {folder} is in use by another job: stop it, or choose another")
        except OSError as error:
            return f"cannot lock files ({error.strerror})"
        return None

    with ExitStack() as stack:
        flaw = world.ask_first_rank(acquire)
        if flaw is None and world.any(world.rank != 0 and _can_lock_too(path)):
            flaw = "keeps its locks to one node"
        yield [f"Warning: the file system of {folder} {flaw}, so a second job there would not be refused"] * bool(flaw)


def require_shared(folder: Path, world: World) -> None:
    """Or the first save would be the one to find out."""

    def leave_mark() -> Path:
        mark = folder / f".seen-by-all-{uuid.uuid4().hex}"
        mark.touch()
        return mark

    mark, deadline = world.ask_first_rank(leave_mark), time.monotonic() + _SIGHT_WAIT_SECONDS
    while not mark.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    seen = world.gather(mark.exists())
    world.ask_first_rank(mark.unlink)
    if not all(seen):
        raise JobError(
            f"rank {seen.index(False)} does not see the run.dir of rank 0, {folder}: checkpoints need a file system "
            "that all nodes share"
        )


def _lock(file: BinaryIO, wait_seconds: float) -> bool:
    deadline = time.monotonic() + wait_seconds
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.05)
        else:
            return True


def _can_lock_too(path: Path) -> bool:
    try:
        with open(path, "r+b") as file:
            return _lock(file, 0)
    except OSError:  # this node does not see the file
        return False
