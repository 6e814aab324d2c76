"""Muon's update of sharded parameters. A matrix is orthogonalised whole, on one of the ranks that hold parts of it."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_layer.core.precision import accumulation_dtype
from moe_layer.ops.muon import descend_, nesterov_, orthogonalize
from moe_layer.optim.members import Member, Part

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
_UPDATE_RMS = 0.2  # about AdamW's, so that its learning rate and its decay carry over


class _Cut(NamedTuple):
    """Ranks that split matrices between them, as `torch.chunk` would."""

    group: dist.ProcessGroup
    axis: int  # -2 or -1
    length: int  # of that axis, whole


def has_whole_matrices(member: Member) -> bool:
    """Whether each index of the first axis of this rank's part can be updated alone."""
    return member.parameter.ndim > 2 and _cut_of(member) is None


def update(parts: Sequence[Part], group: dict[str, Any], grad_scale: Tensor) -> None:
    steps = [part.state["step"] for part in parts]
    torch._foreach_add_(steps, [(~grad_scale.isnan()).float()] * len(steps))
    wide = accumulation_dtype(parts[0].weight.dtype)
    dtype = DTYPES.get(group["orthogonalize_in"], torch.bfloat16 if grad_scale.is_cuda else wide)
    dtype = wide if wide == torch.float64 else dtype

    def direction_of(part: Part) -> Tensor:
        return nesterov_(part.state["momentum"], part.grad, grad_scale, group["momentum"], dtype)

    def descend(part: Part, direction: Tensor) -> None:
        lr, longer_side = float(group["lr"]), max(_block_shape(part.member))
        factors = {"kept": 1 - lr * group["weight_decay"], "rate": lr * _UPDATE_RMS * math.sqrt(longer_side)}
        descend_(part.weight, part.state.get("remainder"), direction, grad_scale, **factors)

    shared = defaultdict(list)
    for part in parts:
        if (cut := _cut_of(part.member)) is not None:
            shared[cut, part.member.parameter.shape, part.member.blocks].append(part)
        elif part.weight.numel() > 0:
            # Always in the pieces in which offloaded state arrives, since a GEMM's last bits depend on its batch.
            for piece in part.pieces() if part.weight.ndim > 2 else [part]:
                descend(piece, _orthogonalize_blocks_(direction_of(piece), part.member, group["eps"]))
    for (cut, *_), alike in shared.items():
        for start in range(0, len(alike), cut.group.size()):
            turn = alike[start : start + cut.group.size()]
            directions = _on_owners([direction_of(part) for part in turn], turn[0].member, cut, group["eps"])
            for part, direction in zip(turn, directions, strict=True):
                descend(part, direction)


def _block_shape(member: Member) -> tuple[int, int]:
    """The length of a block along the axis on which the blocks lie, and its other side."""
    shape, blocks = member.parameter.shape, member.blocks
    return shape[blocks.axis] // blocks.number, shape[-3 - blocks.axis]


def _orthogonalize_blocks_(directions: Tensor, member: Member, eps: float) -> Tensor:
    """`directions` holds some of the parameter's blocks, each whole."""
    blocks = member.blocks
    length, other_side = _block_shape(member)
    view = directions if blocks.axis == -2 else directions.mT
    view = (
        view.unflatten(-2, (length, -1)).transpose(-2, -3) if blocks.interleaved else view.unflatten(-2, (-1, length))
    )
    view.copy_(orthogonalize(view.reshape(-1, length, other_side), eps).unflatten(0, view.shape[:-2]))
    return directions


def _cut_of(member: Member) -> _Cut | None:
    """None if no block lies on more than one rank."""
    parameter, blocks = member.parameter, member.blocks
    if not isinstance(parameter, DTensor):
        return None
    mesh = parameter.device_mesh
    axes = {number: getattr(each, "dim", 0) - parameter.ndim for number, each in enumerate(parameter.placements)}
    cuts = [
        _Cut(mesh.get_group(number), axis, parameter.shape[axis])
        for number, axis in axes.items()
        if axis >= -2 and mesh.size(number) > 1 and not parameter.placements[number].is_replicate()
    ]
    if len(cuts) > 1:
        raise ValueError(f"Muon needs each matrix split along one axis of a mesh, and {member.name} is split on two")
    if cuts and cuts[0].axis == blocks.axis and not blocks.interleaved:
        return None if _chunk_lengths(cuts[0])[0] % _block_shape(member)[0] == 0 else cuts[0]
    return next(iter(cuts), None)


def _chunk_lengths(cut: _Cut) -> list[int]:
    longest = math.ceil(cut.length / cut.group.size())
    ends = [min(rank * longest, cut.length) for rank in range(cut.group.size() + 1)]
    return [end - start for start, end in itertools.pairwise(ends)]


def _on_owners(shards: list[Tensor], member: Member, cut: _Cut, eps: float) -> list[Tensor]:
    """Rank r of the cut gathers the r-th of several parameters that are shaped like `member`, and returns its parts."""
    ranks, is_owner = cut.group.size(), cut.group.rank() < len(shards)
    moved = [shard.movedim(cut.axis, 0) for shard in shards]  # so that the ranks' parts follow each other
    rest = moved[0].shape[1:]
    to_owners = [len(moved[0])] * len(moved) + [0] * (ranks - len(moved))
    from_holders = _chunk_lengths(cut) if is_owner else [0] * ranks

    sent = torch.cat(moved).contiguous()
    whole = sent.new_empty(sum(from_holders), *rest)
    dist.all_to_all_single(whole, sent, from_holders, to_owners, cut.group)
    if is_owner:
        _orthogonalize_blocks_(whole.movedim(0, cut.axis), member, eps)
    dist.all_to_all_single(sent, whole, to_owners, from_holders, cut.group)
    return [part.movedim(0, cut.axis).contiguous() for part in sent.split(to_owners[: len(moved)])]
