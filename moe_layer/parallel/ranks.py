"""What loading and saving need to know of the other ranks."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def from_every_rank(value: Any) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def failing_together(enabled: bool = True) -> Iterator[None]:
    """A barrier at which one rank's error becomes every rank's, so that none waits for a peer that has gone."""
    if not enabled:
        yield
        return
    try:
        yield
    except Exception as error:
        from_every_rank(f"{type(error).__name__}: {error}")
        raise
    for peer, message in enumerate(from_every_rank(None)):
        if message is not None:
            raise RuntimeError(f"rank {peer} failed with {message}")
