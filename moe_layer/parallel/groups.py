"""Process groups and device meshes, and the little that is needed of FSDP2's private API."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from moe_layer.parallel.ranks import from_every_rank
from moe_layer.parallel.timeouts import default_timeout


def world_size() -> int:
    """The number of ranks, known before the default group exists."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def join_ranks(model: nn.Module, device: torch.device | str | None) -> torch.device:
    """Makes sure that the default group exists, and returns this rank's device, now the current one."""
    device = _default_device(model) if device is None else torch.device(device)
    if device.type == "cuda":
        if device.index is None:
            device = torch.device("cuda", _own_gpu())
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        if "RANK" in os.environ:
            dist.init_process_group(backend)
        else:
            dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    return device


def _own_gpu() -> int:
    """The current one, if the script has chosen. `init_process_group` does not, and leaves every rank on GPU 0."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    if not dist.is_initialized():
        return local_rank
    current = torch.cuda.current_device()
    chosen = any(from_every_rank(current))
    return current if chosen or local_rank >= torch.cuda.device_count() else local_rank


def _default_device(model: nn.Module) -> torch.device:
    for parameter in model.parameters():
        if parameter.is_cuda:
            return parameter.device
    on_gpus = torch.cuda.is_available() and (not dist.is_initialized() or dist.get_backend() != "gloo")
    return torch.device("cuda" if on_gpus else "cpu")


def world_mesh(device: torch.device) -> DeviceMesh:
    # Not init_device_mesh, which puts NCCL in gloo's place wherever it finds a GPU.
    return DeviceMesh.from_group(_world(), device.type, mesh_dim_names=("world",))


def expert_mesh(
    device: torch.device,
    ep_size: int,
    groups: list[dist.ProcessGroup] | None = None,
    *,
    within: DeviceMesh | None = None,
) -> DeviceMesh:
    """The (dp, ep) mesh. Neighbouring ranks share one set of experts, so that tokens stay inside a node."""
    mine = list(range(dist.get_world_size())) if within is None else within.mesh.tolist()
    ranks = torch.tensor(mine, device="cpu").view(-1, ep_size)
    if groups is None:
        groups = [new_group_beside_others(axis.tolist(), device) for axis in (ranks.T, ranks)]
    return DeviceMesh.from_group(groups, device.type, mesh=ranks, mesh_dim_names=("dp", "ep"))


def new_group_beside_others(rows: list[list[int]], device: torch.device, **options: Any) -> dist.ProcessGroup:
    """The group of the row that holds this rank. Every rank takes part in making each, those of other meshes too."""
    if sum(map(len, rows)) < dist.get_world_size():
        rows = [list(row) for row in sorted({tuple(row) for theirs in from_every_rank(rows) for row in theirs})]
    return dist.new_subgroups_by_enumeration(rows, default_timeout(), **options)[0]


def uses_nccl(group: dist.ProcessGroup, device: torch.device) -> bool:
    return device.type == "cuda" and "nccl" in dist.get_backend_config(group)


def nccl_options(sms: int) -> Any:
    """For collectives that run beside GEMMs: on so many SMs, and ahead of whatever else waits for one."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = sms
    return options


def fsdp_has_run(model: nn.Module) -> bool:
    return any(m._get_fsdp_state()._is_root is not None for m in model.modules() if isinstance(m, FSDPModule))


def gather_with_block(block: nn.Module) -> None:
    """Moves the hooks of the FSDP2 units inside `block` onto it, so that its own forward compiles whole."""
    for unit in block.modules():
        if unit is not block and isinstance(unit, FSDPModule):
            state = unit._get_fsdp_state()
            state._pre_forward_hook_handle.remove()
            state._post_forward_hook_handle.remove()
            state._pre_forward_hook_handle = block.register_forward_pre_hook(state._pre_forward, with_kwargs=True)
            state._post_forward_hook_handle = block.register_forward_hook(state._post_forward, prepend=True)


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD
