"""Whether a job's checkpoints will fit on the disk and in host memory, found out before its first step."""

import shutil
import socket
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_layer.train.checkpoint.files import list_checkpoints
from moe_layer.train.checkpoint.saver import is_kept_for_good
from moe_layer.train.checkpoint.state import OWN_STATE
from moe_layer.train.errors import JobError
from moe_layer.train.launch.world import World
from moe_layer.train.settings.config import Config

_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# By the controller that /proc/self/cgroup names (none in version 2): the limit's file, and what counts against it.
_MEMORY_CONTROLLERS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def check_room(state: dict[str, Tensor], folder: Path, config: Config, world: World, start_step: int) -> list[str]:
    """Returns lines that say what the saves of `state` will take. Every rank calls it."""
    copied = sum(_bytes(tensor.to_local() if isinstance(tensor, DTensor) else tensor) for tensor in state.values())
    own = sum(_bytes(tensor) for key, tensor in state.items() if key.startswith(OWN_STATE))
    shared = sum(_bytes(tensor) for key, tensor in state.items() if not key.startswith(OWN_STATE))
    ranks = world.gather((socket.gethostname(), copied, own, _free_host_memory()))
    size = shared + sum(own for _, _, own, _ in ranks)

    needed: Counter[str] = Counter()
    for node, copied, _, _ in ranks:
        needed[node] += copied
    shortages = [
        f"a save copies {_amount(needed[node])} to the host memory of {node}, which has {_amount(free)} free. Add "
        "memory or nodes"
        for node, _, _, free in ranks
        if needed[node] > free
    ][:1]
    shortages += world.ask_first_rank(lambda: _disk_shortage(size, folder, config, start_step))
    if shortages and config.checkpoint.require_room:
        raise JobError(f"{shortages[0]}. To start regardless, add checkpoint.require_room=false")
    summary = f"Checkpoints: {_amount(size)} each, through {_amount(max(needed.values()))} of a node's host memory"
    return [summary, *(f"Warning: {shortage}" for shortage in shortages)]


def _disk_shortage(size: int, folder: Path, config: Config, start_step: int) -> list[str]:
    settings = config.checkpoint
    replaced = sum(not is_kept_for_good(each, settings) for each in list_checkpoints(folder))
    rotating = replace(settings, keep=max(settings.keep - replaced, 0))  # Those that are there make room as they go.
    more = rotating.most_on_disk(start_step + 1, config.train.steps)
    place = folder / "checkpoints" if (folder / "checkpoints").exists() else folder  # it may link to another disk
    if more * size <= (free := shutil.disk_usage(place).free):
        return []
    return [
        f"the checkpoints need {_amount(more * size)} more in {folder} ({more} × {_amount(size)}), and its disk has "
        f"{_amount(free)} free. Make room, or keep fewer with checkpoint.keep and checkpoint.keep_every"
    ]


def _free_host_memory() -> int:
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


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
