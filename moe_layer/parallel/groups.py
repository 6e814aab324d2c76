"""Process groups and device meshes, and the little that is needed of FSDP2's private API."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule

from moe_layer.core.private_api import private_api_of
from moe_layer.parallel.ranks import from_every_rank
from moe_layer.parallel.startup.devices import RankDevice, can_use_nccl, describe_device, local_gpu, require_one_kind
from moe_layer.parallel.startup.network import choose_gloo_interface, set_nccl_defaults
from moe_layer.parallel.startup.rendezvous import fresh_store, gather_through_store
from moe_layer.parallel.timeouts import default_timeout

COLLECTIVE_SMS = 16  # that a collective may take, and that GEMMs beside it leave free


def world_size() -> int:
    """The number of ranks, known before the default group exists."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def join_ranks(model: nn.Module, device: torch.device | str | None) -> torch.device:
    """Makes sure that the default group exists, and returns this rank's device, now the current one."""
    device = _default_device(model) if device is None else torch.device(device)
    if dist.is_initialized():
        set_nccl_defaults()
        return _device_in_existing_group(device)
    if device.type == "cuda":
        device = local_gpu() if device.index is None else device
        torch.cuda.set_device(device)
    timeout = dist.default_pg_timeout
    if "RANK" in os.environ:
        rank, size = int(os.environ["RANK"]), world_size()
        start_default_group(device, fresh_store(rank, size, timeout), rank, size, timeout)
    else:
        start_default_group(device, dist.HashStore(), 0, 1, timeout)
    return device


def start_default_group(
    device: torch.device, store: dist.Store, rank: int, size: int, timeout: timedelta, nccl: str = "cpu:gloo,cuda:nccl"
) -> None:
    """Every rank chooses the backend from all ranks' devices, so all choose alike, or all raise."""
    described = gather_through_store(store, "device", rank, size, describe_device(device))
    on_nccl = can_use_nccl([RankDevice(*each) for each in described])
    set_nccl_defaults()
    choose_gloo_interface(store, rank, size)
    options = nccl_options(timeout=timeout) if on_nccl else None
    dist.init_process_group(
        nccl if on_nccl else "gloo", store=store, rank=rank, world_size=size, timeout=timeout, pg_options=options
    )


def _device_in_existing_group(device: torch.device) -> torch.device:
    """A GPU with no number is the current one, if the script has chosen. `init_process_group` leaves all on GPU 0."""
    on_gpu = device.type == "cuda"
    chosen = any(from_every_rank(on_gpu and torch.cuda.current_device() > 0))
    if on_gpu:
        if device.index is None:
            device = torch.device("cuda", torch.cuda.current_device()) if chosen else local_gpu()
        torch.cuda.set_device(device)
    require_one_kind(from_every_rank(describe_device(device)))
    return device


def _default_device(model: nn.Module) -> torch.device:
    for parameter in model.parameters():
        if parameter.is_cuda:
            return parameter.device
    on_gpus = torch.cuda.is_available() and (not dist.is_initialized() or dist.get_backend() != "gloo")
    return torch.device("cuda" if on_gpus else "cpu")


def world_mesh(device: torch.device) -> DeviceMesh:
    """On the default group, unless that is the user's own and has NCCL's default options."""
    group = _world()
    if uses_nccl(group, device) and _cluster_size(group, device) != 1:
        group = new_group_beside_others([list(range(group.size()))], device)
    # Not init_device_mesh, which puts NCCL in gloo's place wherever it finds a GPU.
    return DeviceMesh.from_group(group, device.type, mesh_dim_names=("world",))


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
    """The group of the row that holds this rank. Every rank takes part in making each, those of other meshes too.

    It has the default group's backend and timeout, and on NCCL it can run beside GEMMs. The same rows get the same
    group again, because each communicator takes GPU memory.
    """
    if sum(map(len, rows)) < dist.get_world_size():
        rows = [list(row) for row in sorted({tuple(row) for theirs in from_every_rank(rows) for row in theirs})]
    made, key = _groups_within(_world()), (str(rows), device.type, options.get("backend"))
    if key not in made:
        if uses_nccl(_world(), device) and options.get("backend") != "gloo":
            options.setdefault("pg_options", nccl_options())
        made[key] = dist.new_subgroups_by_enumeration(rows, default_timeout(), **options)[0]
    return made[key]


@functools.cache
def _groups_within(world: dist.ProcessGroup) -> dict[tuple, dist.ProcessGroup]:
    return {}


def uses_nccl(group: dist.ProcessGroup, device: torch.device) -> bool:
    return device.type == "cuda" and "nccl" in dist.get_backend_config(group)


@private_api_of("torch")
def nccl_options(sms: int = COLLECTIVE_SMS, timeout: timedelta | None = None) -> Any:
    """For collectives that run beside GEMMs: on so many SMs, and ahead of whatever else waits for one."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = sms
    # NCCL's default clusters of 4 need neighbouring SMs, and the GEMMs leave scattered ones.
    options.config.cga_cluster_size = 1
    options._timeout = timeout or default_timeout()  # torch warns unless it is the group's
    return options


@private_api_of("torch")
def fsdp_has_run(model: nn.Module) -> bool:
    return any(m._get_fsdp_state()._is_root is not None for m in model.modules() if isinstance(m, FSDPModule))


def gather_with_block(block: nn.Module) -> None:
    """Moves the hooks of the FSDP2 units inside `block` onto it, so that its own forward compiles whole."""
    for unit in block.modules():
        if unit is not block and isinstance(unit, FSDPModule):
            gather_with(unit, block)


@private_api_of("torch")
def gather_with(unit: Any, module: nn.Module) -> None:
    """Has the forward of `module` gather the weights of an FSDP2 unit, in the place of the unit's own forward."""
    state = unit._get_fsdp_state()
    state._pre_forward_hook_handle.remove()
    state._post_forward_hook_handle.remove()
    state._pre_forward_hook_handle = module.register_forward_pre_hook(state._pre_forward, with_kwargs=True)
    state._post_forward_hook_handle = module.register_forward_hook(state._post_forward, prepend=True)


@private_api_of("torch")
def _cluster_size(group: Any, device: torch.device) -> int:
    return group._get_backend(device).options.config.cga_cluster_size


def _world() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD
