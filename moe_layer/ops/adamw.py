"""AdamW's step for fp32 weights, with the gradients' clipping folded in, on moments in fp32 or packed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from moe_layer.core.backends import resolve_backend
from moe_layer.core.moments import DROPPED_BITS, LARGEST_CODE, RATIO_UNIT, SMALLEST_SQUARE, SQUARE_BITS


class Slot(NamedTuple):
    """This rank's part of a parameter, and of all that goes with it."""

    weight: Tensor
    grad: Tensor
    moments: tuple[Tensor, ...]  # two in fp32, or one that is packed
    step: Tensor  # the number of updates so far
    seed: int  # with the step, it decides how the packed moments are rounded


def adamw_(
    slots: Sequence[Slot],
    grad_scale: Tensor,
    *,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    backend: str = "auto",
) -> None:
    """Updates with each gradient times `grad_scale`. If that is NaN nothing changes, not even the step."""
    if resolve_backend(backend, grad_scale.device, slots[0].weight.dtype) == "torch":
        if not grad_scale.isnan():
            for slot in slots:
                _in_torch(slot, grad_scale, lr, betas, eps, weight_decay)
        return
    from moe_layer.kernels.adamw import update_  # imports Triton

    # All on the device, so that the host can launch every kernel before it learns the gradients' norm.
    steps = [slot.step for slot in slots]
    torch._foreach_add_(steps, [(~grad_scale.isnan()).float()] * len(steps))
    step = torch.stack(steps).double()
    columns = grad_scale.expand_as(step), torch.full_like(step, 1 - lr * weight_decay)
    factors = torch.stack([*columns, lr / (1 - betas[0] ** step), (1 - betas[1] ** step).rsqrt()], 1).float()
    for slot, row in zip(slots, factors.unbind(), strict=True):
        update_(slot.weight, slot.grad.contiguous(), slot.moments, row, slot.step, slot.seed, betas, eps)


def _in_torch(
    slot: Slot, grad_scale: Tensor, lr: float, betas: tuple[float, float], eps: float, weight_decay: float
) -> None:
    packed = len(slot.moments) == 1
    mean, square = unpack_moments(*slot.moments) if packed else slot.moments
    grad = (slot.grad * grad_scale).contiguous()
    options: Any = {"beta1": betas[0], "beta2": betas[1], "lr": lr, "weight_decay": weight_decay, "eps": eps}
    adamw(
        [slot.weight], [grad], [mean], [square], [], [slot.step], fused=True, amsgrad=False, maximize=False, **options
    )
    if packed:
        generator = torch.Generator(mean.device).manual_seed(hash((slot.seed, int(slot.step))))
        slot.moments[0].copy_(pack_moments(mean, square, generator))


def unpack_moments(packed: Tensor) -> tuple[Tensor, Tensor]:
    square = _square_of(packed.int() & (2**SQUARE_BITS - 1))
    code = (packed >> SQUARE_BITS).float()
    return RATIO_UNIT * code * code.abs() * square.sqrt(), square


def pack_moments(mean: Tensor, square: Tensor, generator: torch.Generator) -> Tensor:
    """Rounds each stochastically, so that on average nothing is lost."""
    noise = torch.rand(2, *mean.shape, generator=generator, device=mean.device)
    bits = square.view(torch.int32) - SMALLEST_SQUARE + (noise[0] * 2**DROPPED_BITS).int()
    square_code = (bits >> DROPPED_BITS).clamp(0, 2**SQUARE_BITS - 1)
    units = mean.abs() / (RATIO_UNIT * _square_of(square_code).sqrt())
    below = units.sqrt().floor()
    code = (below + (noise[1] * (2 * below + 1) < units - below * below)).clamp(max=LARGEST_CODE)
    return (code.copysign(mean).int() << SQUARE_BITS | square_code).short()


def _square_of(code: Tensor) -> Tensor:
    return ((code << DROPPED_BITS) + SMALLEST_SQUARE).view(torch.float32)
