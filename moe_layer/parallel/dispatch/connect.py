"""Gives each experts module the dispatcher that joins it to the other ranks."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moe_layer.core.checks import require, require_one_of
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.dispatch.chunks import visited_ranks
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.parallel.groups import COLLECTIVE_SMS, new_group_beside_others, uses_nccl
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.wire import GroupWire

DISPATCHES = ("counted", "fixed")
_NODE_GPUS = 8
_FEWEST_LIVE_IN_A_NODE, _FEWEST_LIVE_BETWEEN_NODES = 0.2, 0.75  # the share of a slot's rows that have work


def check_dispatch(dispatch: str | None, max_rows: int | None) -> None:
    require_one_of("dispatch", dispatch, (None, *DISPATCHES))
    if dispatch == "fixed":
        require(max_rows is None, "max_rows", 'None with dispatch="fixed", which has room for every token', max_rows)


def connect(stacks: list[Experts], mesh: DeviceMesh, dispatch: str | None, max_rows: int | None) -> None:
    """With `dispatch` None it is counted, until `prefer_fixed_dispatch` finds the other to be quicker."""
    _refuse_plain_ddp()
    if mesh["ep"].size() == 1:
        return
    wire, meter = _fixed_wire(mesh) if dispatch == "fixed" else GroupWire(mesh.get_group("ep")), TrafficMeter()
    for number, experts in enumerate(stacks):
        if dispatch == "fixed":
            experts.dispatcher = FixedDispatcher(experts.config, wire, meter, layer=number)
        else:
            experts.dispatcher = AllToAllDispatcher(experts.config, wire, meter, layer=number, max_rows=max_rows)
            if dispatch is None and max_rows is None:
                experts.dispatcher.left_open = (mesh, wire)


def suits_fixed_dispatch(configs: Iterable[MoEConfig], ep: int) -> bool:
    """It sends every token to every rank. In a node, compiled layers win that back unless most rows are dead."""
    live = min(visited_ranks(config.top_k, ep) / ep for config in configs)
    return live >= (_FEWEST_LIVE_IN_A_NODE if ep <= _NODE_GPUS else _FEWEST_LIVE_BETWEEN_NODES)


def prefer_fixed_dispatch(model: nn.Module) -> None:
    """For layers that will be compiled, if the user has left the dispatch open. Call it on every rank."""
    stacks = [experts for _, experts in routed_experts(model)]
    meshes = [_mesh_if_left_open(experts) for experts in stacks]
    if not stacks or any(mesh is None for mesh in meshes):
        return
    mesh: Any = meshes[0]
    # Without the fused kernels, fixed dispatch computes on room for the worst case. On gloo the host waits anyway.
    are_fused = all(experts.config.backend != "torch" and experts.is_fused for experts in stacks)
    on_nccl = uses_nccl(mesh.get_group("ep"), torch.device(mesh.device_type))
    if are_fused and on_nccl and suits_fixed_dispatch((experts.config for experts in stacks), mesh["ep"].size()):
        connect(stacks, mesh, "fixed", None)


def _mesh_if_left_open(experts: Experts) -> DeviceMesh | None:
    dispatcher = experts.dispatcher
    if not isinstance(dispatcher, AllToAllDispatcher) or dispatcher.left_open is None:
        return None
    mesh, wire = dispatcher.left_open
    return mesh if dispatcher.wire is wire else None


def _fixed_wire(mesh: DeviceMesh) -> GroupWire:
    group, device, rows = mesh.get_group("ep"), torch.device(mesh.device_type), mesh.mesh.tolist()
    if not uses_nccl(group, device):
        return GroupWire(group)
    devices = new_group_beside_others(rows, device, backend="nccl")
    return GroupWire(devices, new_group_beside_others(rows, device, backend="gloo"), COLLECTIVE_SMS)


@functools.cache
def _refuse_plain_ddp() -> None:
    """DDP's constructor registers its module before it overwrites every rank's parameters with rank 0's."""

    def check(parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, DistributedDataParallel) and child is not None and is_split(child):
            raise ValueError(
                "DistributedDataParallel cannot wrap a model whose experts are sharded: it would overwrite them with "
                "rank 0's. The sharded model already averages its gradients over all ranks, so use it as it is"
            )

    register_module_module_registration_hook(check)
