"""Keeps a second job out of `run.dir`, and finds out whether all nodes see the same one."""

import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from moe_layer.train.errors import JobError
from moe_layer.train.launch.world import World

_LOCK_WAIT_SECONDS = 1  # for a job that is on its way out
_SIGHT_WAIT_SECONDS = 90  # NFS may remember for a minute that a folder was not there
_BEAT_SECONDS, _SILENCE_SECONDS = 2.0, 20.0  # between a job's heartbeats, and after which it counts as dead


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Rank 0 holds a lock, which the system releases however the process ends.

    Many cluster file systems have no locks, or keep them to one node. So it also keeps up a heartbeat in a file.
    """

    def take_lock() -> bool:
        try:
            stack.enter_context(FileLock(folder / ".lock", timeout=_LOCK_WAIT_SECONDS, fallback_to_soft=False))
        except Timeout:
            raise
        except (OSError, NotImplementedError):  # The file system has no locks.
            return False
        return True

    def acquire() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            stack.enter_context(_heartbeat(folder / ".heartbeat", has_lock=take_lock()))
        except (Timeout, FileExistsError) as error:
            cause = "is in use by another job: stop it, or choose another" if folder.is_dir() else "is not a folder"
            raise ValueError(f"run.dir {folder} {cause}") from error
        except OSError as error:
            raise ValueError(f"cannot write into run.dir {folder}: {error}") from error

    with ExitStack() as stack:
        world.ask_first_rank(acquire)
        yield


@contextmanager
def _heartbeat(file: Path, has_lock: bool) -> Iterator[None]:
    """Raises FileExistsError if another job's heart beats in `file`. No clocks are compared."""
    host, done = f"{socket.gethostname()} ", threading.Event()
    with suppress(FileNotFoundError):
        last, deadline = file.read_text(), time.monotonic() + _SILENCE_SECONDS
        is_dead = has_lock and last.startswith(host)  # On this node, a job that lived would have the lock.
        while not is_dead and file.read_text() == last:
            time.sleep(_BEAT_SECONDS / 4)
            is_dead = time.monotonic() > deadline
        if is_dead:
            file.unlink()
    with open(file, "x") as first_beat:
        first_beat.write(host + uuid.uuid4().hex)

    def beat() -> None:
        while not done.wait(_BEAT_SECONDS):
            with suppress(OSError), open(file, "r+") as each_beat:  # A full disk is for the saver to report.
                each_beat.write(host + uuid.uuid4().hex)

    thread = threading.Thread(target=beat, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        file.unlink(missing_ok=True)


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
