"""The gradient norm of a model whose parameters lie on several meshes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_layer.core.checks import require
from moe_layer.core.precision import accumulation_dtype


@torch.no_grad()
def clip_grad_norm_(
    parameters: Iterable[Tensor] | Tensor, max_norm: float, *, stages: "dist.ProcessGroup | None" = None
) -> Tensor:
    """Scales the gradients so that their 2-norm over all ranks is at most `max_norm`, and returns the norm before.

    Call it on every rank. All get the same plain tensor, and none waits for the device. A norm that is not finite
    leaves the gradients as they are: skip the step then. `max_norm=math.inf` only measures.

    The ranks are those over which the parameters are sharded. `stages` joins them to the ranks that hold the rest of
    a pipelined model, so that the norm is the whole model's.
    """
    is_number = isinstance(max_norm, int | float) and not isinstance(max_norm, bool)
    require(is_number and max_norm > 0, "max_norm", "a positive number", max_norm)
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    require(bool(parameters), "parameters", "at least one tensor (is it a generator that was used up?)", parameters)
    if not all(getattr(parameter, "allreduce", True) for parameter in parameters):
        raise ValueError(
            "parameters belong to a DeepSpeed engine, which clips for itself: set gradient_clipping in its config"
        )

    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    shards = [(grad.to_local() if isinstance(grad, DTensor) else grad, shard_count(grad)) for grad in grads]
    mesh = _widest_mesh(parameters)
    groups = [*([] if mesh is None else mesh.get_all_groups()), *([] if stages is None else [stages])]
    norm = clip_shards_(shards, max_norm, 1 if mesh is None else mesh.size(), parameters[0].device, groups)
    return norm.to(accumulation_dtype(parameters[0].dtype))


@torch.no_grad()
def clip_shards_(
    shards: list[tuple[Tensor, int]],
    max_norm: float,
    ranks: int,
    device: torch.device,
    groups: Sequence["dist.ProcessGroup | None"] = (None,),
) -> Tensor:
    """Takes this rank's part of each gradient, and into how many parts it is split. Returns the norm in float64.

    The squares are summed over each of `groups` in turn.
    """
    grads: dict[tuple[int, torch.dtype, torch.device], list[Tensor]] = defaultdict(list)
    for local, parts in shards:
        if local.numel() > 0:
            grads[parts, local.dtype, local.device].append(local)

    square = torch.zeros((), dtype=torch.float64, device=device)
    for (parts, dtype, _), group in grads.items():
        norms = torch.stack(torch._foreach_norm(group, 2, accumulation_dtype(dtype))).to(device)
        square += norms.double().square().sum() * (parts / ranks)  # ranks / parts hold the same numbers
    for peers in groups:
        if dist.get_world_size(peers) > 1:
            dist.all_reduce(square, group=peers)
    norm = square.sqrt()

    if max_norm < math.inf:
        factor = torch.where(norm.isfinite(), (max_norm / (norm + 1e-6)).clamp(max=1), 1)
        for (_, dtype, their_device), group in grads.items():
            torch._foreach_mul_(group, factor.to(their_device, accumulation_dtype(dtype)))
    return norm


def _widest_mesh(parameters: list[Tensor]) -> DeviceMesh | None:
    """The mesh that holds the ranks of all the others. The fewer its dimensions, the fewer the collectives."""
    meshes = list(dict.fromkeys(p.device_mesh for p in parameters if isinstance(p, DTensor)))
    if not meshes:
        return None
    widest = max(meshes, key=lambda mesh: (mesh.size(), -mesh.ndim))
    ranks = set(widest.mesh.flatten().tolist())
    if not all(ranks.issuperset(mesh.mesh.flatten().tolist()) for mesh in meshes):
        raise ValueError(f"parameters must be sharded within one mesh of ranks, and they lie on {meshes}")
    return widest


def shard_count(tensor: Tensor) -> int:
    """Into how many different parts a tensor is split. A plain tensor is taken to be the same on all ranks."""
    if not isinstance(tensor, DTensor):
        return 1
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"gradients must be reduced before they are clipped, got placements {tensor.placements}")
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())
