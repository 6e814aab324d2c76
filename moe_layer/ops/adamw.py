"""AdamW's step, with the gradients' clipping folded in, on moments in full or packed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moe_layer.core.backends import resolve_backend
from moe_layer.core.moments import (
    DROPPED_BITS,
    HASH_FACTORS,
    LARGEST_CODE,
    RATIO_UNIT,
    SMALLEST_SQUARE,
    SQUARE_BITS,
)
from moe_layer.core.precision import accumulation_dtype
from moe_layer.core.remainders import join_remainder, split_remainder_

_UINT32 = 2**32 - 1


class Shard(NamedTuple):
    """This rank's part of a parameter, and of all that goes with it."""

    weight: Tensor
    grad: Tensor
    moments: tuple[Tensor, ...]  # two in full, or one that is packed
    step: Tensor  # the number of updates so far
    remainder: Tensor | None = None  # of a 16-bit weight
    # Packed moments are rounded by a hash of the step and of a number that each element has. The shard consists of
    # equal runs of elements whose numbers are consecutive, and these are the first number of each run.
    run_starts: Tensor | None = None


def adamw_(
    shards: Sequence[Shard],
    grad_scale: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    backend: str = "auto",
) -> None:
    """Updates with each gradient times `grad_scale`. If that is NaN nothing changes, not even the step.

    The weights have one device and one dtype. The host never waits for that device.
    """
    if resolve_backend(backend, grad_scale.device, accumulation_dtype(shards[0].weight.dtype)) == "torch":
        for shard in shards:
            _in_torch(shard, grad_scale, lr, betas, eps, weight_decay)
        return
    from moe_layer.kernels.adamw import update_  # imports Triton

    steps = [shard.step for shard in shards]
    torch._foreach_add_(steps, [(~grad_scale.isnan()).float()] * len(steps))
    step = torch.stack(steps).double()
    columns = grad_scale.expand_as(step), torch.full_like(step, 1 - lr * weight_decay)
    factors = torch.stack([*columns, lr / (1 - betas[0] ** step), (1 - betas[1] ** step).rsqrt()], 1).float()
    for shard, row in zip(shards, factors.unbind(), strict=True):
        weight = shard.weight.contiguous()  # a copy only of such weights as a convolution's with channels last
        state = shard.moments, shard.remainder, shard.step, shard.run_starts
        update_(weight, shard.grad.contiguous(), *state, row, betas, eps)
        if weight is not shard.weight:
            shard.weight.copy_(weight)


def _in_torch(
    shard: Shard, grad_scale: Tensor, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> None:
    packed, skipped = len(shard.moments) == 1, grad_scale.isnan()
    weight = shard.weight if shard.remainder is None else join_remainder(shard.weight, shard.remainder)
    weight = weight.contiguous()
    mean, square = (each.to(weight.dtype) for each in (unpack_moments(*shard.moments) if packed else shard.moments))
    grad = (shard.grad.to(weight.dtype) * grad_scale).contiguous()
    options: Any = {"beta1": betas[0], "beta2": betas[1], "lr": lr, "weight_decay": weight_decay, "eps": eps}
    options |= {"fused": True, "found_inf": skipped.float(), "amsgrad": False, "maximize": False}
    adamw([weight], [grad], [mean], [square], [], [shard.step], **options)
    if shard.remainder is not None:
        split_remainder_(weight, shard.weight, shard.remainder)
    elif weight is not shard.weight:
        shard.weight.copy_(weight)
    if packed and weight.numel() > 0:
        assert shard.run_starts is not None
        noise = rounding_noise(shard.run_starts, weight.numel(), shard.step).view_as(weight)
        (moments,) = shard.moments
        moments.copy_(torch.where(skipped, moments, pack_moments(mean.float(), square.float(), noise)))


def rounding_noise(run_starts: Tensor, size: int, step: Tensor) -> Tensor:
    """32 random bits for each element, the same that the kernel draws."""
    numbers = run_starts[:, None] + torch.arange(size // len(run_starts), device=run_starts.device)
    return _scramble((numbers + _scramble(step.long())) & _UINT32).flatten()


def _scramble(bits: Tensor) -> Tensor:
    bits = (bits ^ (bits >> 16)) * HASH_FACTORS[0] & _UINT32
    bits = (bits ^ (bits >> 15)) * HASH_FACTORS[1] & _UINT32
    return bits ^ (bits >> 15)


def unpack_moments(packed: Tensor) -> tuple[Tensor, Tensor]:
    square = _square_of(packed.int() & (2**SQUARE_BITS - 1))
    code = (packed >> SQUARE_BITS).float()
    return RATIO_UNIT * code * code.abs() * square.sqrt(), square


def pack_moments(mean: Tensor, square: Tensor, noise: Tensor) -> Tensor:
    """Rounds each stochastically, by one half of the 32 bits of `noise`, so that on average nothing is lost."""
    bits = square.view(torch.int32) - SMALLEST_SQUARE + ((noise >> 16) << (DROPPED_BITS - 16)).int()
    square_code = (bits >> DROPPED_BITS).clamp(0, 2**SQUARE_BITS - 1)
    units = mean.abs() / (RATIO_UNIT * _square_of(square_code).sqrt())
    below = units.sqrt().floor()
    chance = (noise & 0xFFFF).float() / 2**16
    code = (below + (chance * (2 * below + 1) < units - below * below)).clamp(max=LARGEST_CODE)
    return (code.copysign(mean).int() << SQUARE_BITS | square_code).short()


def _square_of(code: Tensor) -> Tensor:
    return ((code << DROPPED_BITS) + SMALLEST_SQUARE).view(torch.float32)
