"""How the ranks agree. They do so on the host, so that agreeing never waits for a GPU."""

import contextlib
import functools
import pickle
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from moe_layer.parallel.startup.network import choose_gloo_interface
from moe_layer.parallel.timeouts import all_gather_within, default_timeout

Value = TypeVar("Value")

HOST_GROUP = "moe_layer_hosts"  # the `group_desc` of the groups that are made here
_PATIENCE = timedelta(hours=24)  # a peer that dies closes its socket, which ends the wait at once
_LENGTH_BYTES = 8
_SHORT_MESSAGE_BYTES = 256  # with its length; a longer message takes a second round


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def new_host_group(timeout: timedelta | None = None) -> dist.ProcessGroup:
    """A gloo group of all ranks, for collectives that keep no order with the others. Call it on every rank."""
    if dist.get_backend() == "fake":  # a benchmark's peers do not exist
        return dist.new_group()
    _choose_interface(dist.group.WORLD)
    return dist.new_group(backend="gloo", timeout=timeout or default_timeout(), group_desc=HOST_GROUP)


@functools.cache
def _choose_interface(world: dist.ProcessGroup) -> None:
    """The default group may be the user's own, and on NCCL alone."""
    choose_gloo_interface(dist.PrefixStore("moe_layer", world.get_group_store()), world.rank(), world.size())


def host_group() -> Any:
    """The gloo group that all ranks share for agreeing, for sends and for long waits. None outside a process group.

    The first call must be on every rank.
    """
    return _host_group_of(dist.group.WORLD) if dist.is_initialized() else None


@functools.cache
def _host_group_of(world: dist.ProcessGroup) -> dist.ProcessGroup:
    return new_host_group(_PATIENCE)


def from_every_rank(value: Value, group: Any = None) -> list[Value]:
    """Every rank's `value`, in the order of the ranks. Call it on all of them, and from the main thread.

    A few numbers or a short text take one round between the hosts. The wait ends with the default group's timeout,
    unless `group` names a gloo group to use, with its own ranks and timeout.
    """
    size = dist.get_world_size(group) if dist.is_initialized() else 1
    if size == 1 or dist.get_backend() == "fake":
        return [value] * size
    timeout = default_timeout() if group is None else None
    group = group or host_group()
    pickled = pickle.dumps(value)
    message = len(pickled).to_bytes(_LENGTH_BYTES) + pickled
    messages = _gather_bytes(message, _SHORT_MESSAGE_BYTES, group, timeout)
    longest = _LENGTH_BYTES + max(int.from_bytes(each[:_LENGTH_BYTES]) for each in messages)
    if longest > _SHORT_MESSAGE_BYTES:
        messages = _gather_bytes(message, longest, group, timeout)
    return [pickle.loads(each[_LENGTH_BYTES:]) for each in messages]  # pickle ignores the padding


def _gather_bytes(message: bytes, width: int, group: dist.ProcessGroup, timeout: timedelta | None) -> list[bytes]:
    """Every rank's message, cut or padded to `width`."""
    mine = torch.frombuffer(bytearray(message[:width].ljust(width, b"\0")), dtype=torch.uint8)
    table = np.empty((group.size(), width), np.uint8)
    all_gather_within(timeout, list(torch.from_numpy(table)), mine, group)
    return [row.tobytes() for row in table]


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
