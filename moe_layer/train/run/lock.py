"""Keeps a second job out of `run.dir`, and finds out whether all nodes see the same one."""

import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from moe_layer.train.errors import JobError
from moe_layer.train.launch.world import World

_LOCK_WAIT_SECONDS = 1  # for a job that is on its way out
_SIGHT_WAIT_SECONDS = 90  # NFS may remember for a minute that a folder was not there


@contextmanager
def locked(folder: Path, world: World) -> Iterator[list[str]]:
    """Holds the folder's lock on rank 0, and gives a warning if the file system cannot keep a second job out.

    The system releases the lock however the process ends, so none is ever stale.
    """

    def acquire() -> str | None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            (folder / ".lock").touch()
        except OSError as error:
            raise ValueError(f"cannot write into run.dir {folder}: {error}") from error
        try:
            stack.enter_context(_lock(folder, _LOCK_WAIT_SECONDS))
        except Timeout:
            raise ValueError(f"run.dir {folder} is in use by another job: stop it, or choose another") from None
        except (OSError, NotImplementedError):
            return "cannot lock files"
        return None

    with ExitStack() as stack:
        flaw = world.ask_first_rank(acquire)
        if flaw is None and world.any(world.rank != 0 and _can_lock_too(folder)):
            flaw = "keeps its locks to one node"
        warning = f"Warning: the file system of {folder} {flaw}, so a second job there would not be refused"
        yield [warning] if flaw else []


def require_shared(folder: Path, world: World) -> None:
    """Raises unless every rank sees `folder`, so that the job fails now and not at its first save."""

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


def _lock(folder: Path, wait_seconds: float) -> BaseFileLock:
    return FileLock(folder / ".lock", timeout=wait_seconds, fallback_to_soft=False)


def _can_lock_too(folder: Path) -> bool:
    if not (folder / ".lock").exists():  # This node does not see the folder, and must not make it.
        return False
    try:
        with _lock(folder, 0):
            return True
    except (OSError, NotImplementedError):  # Timeout is an OSError.
        return False
