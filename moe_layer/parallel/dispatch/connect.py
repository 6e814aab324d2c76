"""Gives each experts module the dispatcher that joins it to the other ranks."""

import functools

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from moe_layer.core.checks import require, require_one_of
from moe_layer.nn.experts import Experts
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.parallel.groups import nccl_options, new_group_beside_others, uses_nccl
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.wire import GroupWire

DISPATCHES = ("counted", "fixed")
EXCHANGE_SMS = 16  # that NCCL gets for fixed dispatch, and that the GEMMs leave it


def check_dispatch(dispatch: str, max_rows: int | None) -> None:
    require_one_of("dispatch", dispatch, DISPATCHES)
    if dispatch == "fixed":
        require(max_rows is None, "max_rows", 'None with dispatch="fixed", which has room for every token', max_rows)


def connect(stacks: list[Experts], mesh: DeviceMesh, dispatch: str, max_rows: int | None) -> None:
    _refuse_plain_ddp()
    if mesh["ep"].size() == 1:
        return
    wire, meter = _fixed_wire(mesh) if dispatch == "fixed" else GroupWire(mesh.get_group("ep")), TrafficMeter()
    for number, experts in enumerate(stacks):
        if dispatch == "fixed":
            experts.dispatcher = FixedDispatcher(experts.config, wire, meter, layer=number)
        else:
            experts.dispatcher = AllToAllDispatcher(experts.config, wire, meter, layer=number, max_rows=max_rows)


def _fixed_wire(mesh: DeviceMesh) -> GroupWire:
    group, device, rows = mesh.get_group("ep"), torch.device(mesh.device_type), mesh.mesh.tolist()
    if not uses_nccl(group, device):
        return GroupWire(group)
    devices = new_group_beside_others(rows, device, backend="nccl", pg_options=nccl_options(EXCHANGE_SMS))
    return GroupWire(devices, new_group_beside_others(rows, device, backend="gloo"), EXCHANGE_SMS)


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
