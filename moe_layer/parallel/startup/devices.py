"""Which device each rank has, and what follows from all of them together."""

import os
import socket
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch


class RankDevice(NamedTuple):
    host: str
    gpu: str | None = None  # its UUID, which is the same whatever CUDA_VISIBLE_DEVICES calls it; None on a CPU
    memory: int = 0


def host_name() -> str:
    """As NCCL tells hosts apart."""
    return os.environ.get("NCCL_HOSTID") or socket.gethostname()


def local_gpu() -> torch.device:
    """The one that LOCAL_RANK names. A launcher may show each rank only its own, and ranks may share."""
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def describe_device(device: torch.device) -> RankDevice:
    if device.type != "cuda":
        return RankDevice(host_name())
    properties = torch.cuda.get_device_properties(device)
    return RankDevice(host_name(), str(properties.uuid), properties.total_memory)


def require_one_kind(devices: Sequence[RankDevice]) -> None:
    on_gpu = [device.gpu is not None for device in devices]
    if any(on_gpu) and not all(on_gpu):
        rank = on_gpu.index(False)
        raise ValueError(
            f"rank {rank} on {devices[rank].host} has no GPU, and rank {on_gpu.index(True)} has one: check that node "
            "with nvidia-smi, and its CUDA_VISIBLE_DEVICES"
        )


def can_use_nccl(devices: Sequence[RankDevice]) -> bool:
    """NCCL needs a GPU for each rank. Ranks that all share alike use gloo, and a mixture is taken for a fault."""
    require_one_kind(devices)
    if devices[0].gpu is None:
        return False
    ranks_on = Counter(devices)
    if len(set(ranks_on.values())) > 1:
        crowded = max(ranks_on, key=ranks_on.__getitem__)
        ranks = [rank for rank, device in enumerate(devices) if device == crowded]
        gpus = sum(device.host == crowded.host for device in ranks_on)
        raise ValueError(
            f"ranks {ranks} would share a GPU on {crowded.host}, which shows only {gpus}. If that node has lost a GPU, "
            "replace it. Otherwise start one rank for each GPU"
        )
    return len(ranks_on) == len(devices)


def least_gpu_bytes(devices: Sequence[RankDevice]) -> int | None:
    """The memory that every rank can count on. None on CPUs."""
    ranks_on = Counter(device.gpu for device in devices)
    return min(device.memory // ranks_on[device.gpu] for device in devices) or None
