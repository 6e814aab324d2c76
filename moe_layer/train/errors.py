"""Failures that the user can act on, and so get one line instead of a traceback."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_OUT_OF_MEMORY = (
    "out of memory. Lower train.micro_batch_size or train.seq_len, set train.recompute=all or train.reduce_once=false, "
    "or add ranks and raise parallel.ep. `moe-layer plan` with the same settings says what takes the memory"
)
# gloo raises plain RuntimeErrors, and so does the CPU allocator.
_LOST_PEER = ("Timed out waiting", "Connection closed by peer", "Connection reset by peer", "Broken pipe")
_NO_HOST_MEMORY = "can't allocate memory"
_NO_DISK_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class JobError(Exception):
    """The message is all that the user needs."""


class LostPeerError(JobError):
    """A collective failed because another rank died or did not come."""


class DivergedError(JobError):
    """The gradient stayed non-finite. Every rank raises it in the same step, so they can go on to another run."""


@contextmanager
def blaming_input() -> Iterator[None]:
    """While a job is set up, these exceptions mean a wrong setting or file, not a bug."""
    try:
        yield
    except (ValueError, OSError) as error:
        raise JobError(str(error)) from error


@contextmanager
def explaining_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_DISK_SPACE:
            raise
        raise JobError(f"cannot write in run.dir: {error}. Make room, and run the same command to resume") from error
    except (RuntimeError, MemoryError) as error:
        text = str(error)
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_HOST_MEMORY in text:
            raise JobError(f"{_OUT_OF_MEMORY} ({'. '.join(text.split('. ')[:3])})") from error
        if isinstance(error, torch.distributed.DistStoreError) or any(sign in text for sign in _LOST_PEER):
            raise LostPeerError(
                "another rank died, or did not answer within parallel.timeout. Run the same command to resume "
                f"({text.splitlines()[0]})"
            ) from error
        raise
