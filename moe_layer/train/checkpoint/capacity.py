"""Whether a job's checkpoints will fit on the disk and in host memory, found out before its first step."""

import shutil
import socket
from collections import Counter
from dataclasses import replace
from pathlib import Path

from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_layer.train.checkpoint.files import list_checkpoints
from moe_layer.train.checkpoint.saver import is_kept_for_good
from moe_layer.train.checkpoint.state import OWN_STATE
from moe_layer.train.errors import JobError
from moe_layer.train.launch.host_memory import free_host_memory
from moe_layer.train.launch.world import World
from moe_layer.train.settings.config import Config


def check_room(state: dict[str, Tensor], folder: Path, config: Config, world: World, start_step: int) -> list[str]:
    """Returns lines that say what the saves of `state` will take. Every rank calls it."""
    copied = sum(_bytes(tensor.to_local() if isinstance(tensor, DTensor) else tensor) for tensor in state.values())
    own = sum(_bytes(tensor) for key, tensor in state.items() if key.startswith(OWN_STATE))
    shared = sum(_bytes(tensor) for key, tensor in state.items() if not key.startswith(OWN_STATE))
    ranks = world.gather((socket.gethostname(), copied, own, free_host_memory()))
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


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def _amount(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
