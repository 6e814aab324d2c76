"""Shards the adapters of linear layers and routers that a model gets after `parallelize`."""

from collections.abc import Collection

from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.groups import gather_with_block, world_mesh


def check_within_blocks(model: nn.Module, names: Collection[str]) -> None:
    within = {module for block in find_blocks(model) if isinstance(block, FSDPModule) for module in block.modules()}
    if outside := [name for name in names if model.get_submodule(name) not in within]:
        raise ValueError(
            f"{outside[0]} lies outside the decoder layers, and so needs its adapter before the model is sharded: call "
            "add_lora before parallelize, or pass lora= to hf.from_pretrained"
        )


def shard_adapters(model: nn.Module) -> None:
    """Makes each block's new factors one FSDP2 unit, which is gathered when the block is."""
    stacked = {parameter for _, experts in routed_experts(model) for parameter in experts.parameters()}
    dense = [parameter for parameter in model.parameters() if parameter not in stacked]
    meshes = (parameter.device_mesh for parameter in dense if isinstance(parameter, DTensor))
    mesh = next(meshes, None) or world_mesh(dense[0].device)
    for block in find_blocks(model):
        added = [
            module
            for module in block.modules()
            if any(
                p.requires_grad and p not in stacked and not isinstance(p, DTensor) for p in module.parameters(False)
            )
        ]
        if added:
            fully_shard(added, mesh=mesh, mp_policy=MixedPrecisionPolicy(cast_forward_inputs=False))
            gather_with_block(block)
            for module in added:
                module._was_parallelized = True  # type: ignore[assignment]
