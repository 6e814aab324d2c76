"""Starts a job again, in the same processes, with a smaller plan when it has run out of GPU memory.

When one rank runs out, the others wait for it in a collective that nothing can end in good order. So every rank
replaces its process with a new one, which frees all memory and all communicators. The launcher notices nothing.
"""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import torch

RESTARTING = "ran out of GPU memory. Starting again with the next smaller plan, from the last checkpoint if any"
_CEILINGS = "MOE_LAYER_PLAN_CEILINGS"  # by the run's folder, since a sweep has several
_SIGNS = ("CUDA error: out of memory", "Cuda failure 2 'out of memory'", "CUBLAS_STATUS_ALLOC_FAILED")


class Restart(torch.OutOfMemoryError):
    """Where the job cannot start itself again, this is reported like any other lack of memory."""

    def __init__(self, ceilings: str, cause: Exception) -> None:
        super().__init__(str(cause))
        self.ceilings = ceilings


def plan_ceiling(folder: os.PathLike) -> int | None:
    """The most that the run's plan may take, if an earlier plan has run out of memory."""
    return _ceilings().get(str(folder))


@contextmanager
def restarting_if_memory_runs_out(folder: os.PathLike, next_peak_bytes: int | None) -> Iterator[None]:
    """`next_peak_bytes` is that of the next smaller plan, or None if there is none."""
    try:
        yield
    except RuntimeError as error:
        is_of_a_gpu = isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in _SIGNS)
        if next_peak_bytes is None or not is_of_a_gpu:
            raise
        raise Restart(json.dumps(_ceilings() | {str(folder): next_peak_bytes}), error) from error


def start_again(ceilings: str) -> NoReturn:
    """Runs this process's own command line again. Any thread may call it."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    for descriptor in map(int, os.listdir("/dev/fd")):  # gloo and NCCL would leave their sockets open
        with suppress(OSError):
            os.set_inheritable(descriptor, descriptor <= 2)
    os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {_CEILINGS: ceilings})


def _ceilings() -> dict[str, int]:
    return json.loads(os.environ.get(_CEILINGS, "{}"))
