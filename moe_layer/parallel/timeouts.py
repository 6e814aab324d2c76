"""The timeouts of process groups. torch can set them, and needs its private API to read them or to list the groups."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from moe_layer.core.private_api import private_api_of


@private_api_of("torch")
def all_groups() -> list[dist.ProcessGroup]:
    return list(distributed_c10d._world.pg_map)


def default_timeout() -> timedelta:
    """That of the default group. A new group gets torch's own default instead, however short this one is."""
    return timeout_of(dist.group.WORLD)


@private_api_of("torch")
def timeout_of(group: Any) -> timedelta:
    """The shortest of its backends'."""
    options = [group._get_backend(device).options for device in group._device_types]
    timeouts = [each._timeout for each in options if each is not None]  # the fake backend has no options
    return min(timeouts, default=dist.default_pg_timeout)


def all_gather_within(timeout: timedelta | None, rows: list[Tensor], mine: Tensor, group: dist.ProcessGroup) -> None:
    """`dist.all_gather` with a timeout for this call alone. None is the group's."""
    with private_api_of("torch"):
        options = distributed_c10d.AllgatherOptions()
    if timeout is not None:
        options.timeout = timeout
    group.allgather([rows], [mine], options).wait()
