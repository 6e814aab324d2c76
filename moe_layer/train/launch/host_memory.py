"""How much host memory a rank may still take."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from moe_layer.parallel.startup.devices import host_name
from moe_layer.train.launch.world import World

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller that /proc/self/cgroup names (none in version 2): the limit's file, and what counts against it.
_MEMORY_CONTROLLERS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def least_share_of_host_memory(world: World) -> int:
    """What each rank may take, if those of a host share what is free. Call it on every rank."""
    hosts = world.gather((host_name(), free_host_memory()))
    ranks_on = Counter(host for host, _ in hosts)
    return min(free // ranks_on[host] for host, free in hosts)


def free_host_memory() -> int:
    """Slurm and containers give a job less than the machine has, through its cgroup or one above it."""
    free = [psutil.virtual_memory().available]
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if controller in _MEMORY_CONTROLLERS:
            limit, counted = _MEMORY_CONTROLLERS[controller]
            own = Path(path.lstrip("/"))
            for group in (_CGROUPS / controller / each for each in (own, *own.parents)):
                with suppress(OSError, ValueError):  # a container hides the group, or its limit is "max"
                    used = dict(entry.split() for entry in (group / "memory.stat").read_text().splitlines())
                    free.append(int((group / limit).read_text()) - sum(int(used.get(key, 0)) for key in counted))
    return min(free)
