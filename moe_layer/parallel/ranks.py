"""What loading and saving need to know of the other ranks."""

import contextlib
import functools
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_PATIENCE = timedelta(hours=24)  # a peer that dies closes its socket, which ends the wait at once


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def host_group() -> Any:
    """All ranks on gloo, for long waits and for sends: NCCL would make a communicator for each pair, and time out.

    The first call must be on every rank. None outside a process group.
    """
    return _host_group_of(dist.group.WORLD) if dist.is_initialized() else None


@functools.cache
def _host_group_of(world: dist.ProcessGroup) -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)


def from_every_rank(value: Any, group: Any = None) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def failing_together(enabled: bool = True, group: Any = None) -> Iterator[None]:
    """A barrier at which one rank's error becomes every rank's, so that none waits for a peer that has gone."""
    if not enabled:
        yield
        return
    try:
        yield
    except Exception as error:
        from_every_rank(f"{type(error).__name__}: {error}", group)
        raise
    for peer, message in enumerate(from_every_rank(None, group)):
        if message is not None:
            raise RuntimeError(f"rank {peer} failed with {message}")
