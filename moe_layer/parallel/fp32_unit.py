"""One FSDP2 unit for all the parameters that train in fp32 in a 16-bit model, such as the routers' weights.

A unit has one dtype. These parameters lie in every layer and are small, so they are gathered together when the model's
forward begins, and reduced together when its backward ends. That takes two collectives a pass, and none in a layer.
"""

from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from moe_layer.parallel.groups import gather_with

_MEMBERS = "_in_fp32_unit"  # on a module, the names of its own parameters that the unit manages


class Fp32Unit(nn.Identity):
    """Holds FSDP2's state. The parameters stay in their modules, so their names and the state dict do not change."""


def shard_fp32_unit(root: nn.Module, parameters: Collection[nn.Parameter], mesh: DeviceMesh) -> Fp32Unit | None:
    """Shards those of `parameters` that `root` has. Call it before any other part of `root` is sharded."""
    chosen = set(parameters).intersection(root.parameters())
    if not chosen:
        return None
    for module in root.modules():
        if names := [name for name, each in module.named_parameters(recurse=False) if each in chosen]:
            vars(module)[_MEMBERS] = names
    unit = Fp32Unit()
    unit.root = root  # FSDP2 finds parameters only among a unit's children
    fully_shard(
        unit,
        mesh=mesh,
        mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False),
        reshard_after_forward=False,
        ignored_params=set(root.parameters()) - chosen,
    )
    del unit.root
    root.add_module("fp32_unit", unit)
    gather_with(unit, root)
    return unit


def in_fp32_unit(module: nn.Module) -> Iterator[nn.Parameter]:
    """The unit's parameters within `module`. During a pass they are its gathered copies."""
    return (getattr(each, name) for each in module.modules() for name in vars(each).get(_MEMBERS, ()))


def gather_for_method(root: Any, name: str) -> None:
    """Has another method of `root` than `forward` gather the weights too."""
    for unit in (child for child in root.children() if isinstance(child, Fp32Unit)):
        setattr(unit, name, getattr(root, name))
        register_fsdp_forward_method(unit, name)
        setattr(root, name, getattr(unit, name))
    register_fsdp_forward_method(root, name)
