"""What Muon does to each element before and after it orthogonalises, in one pass over memory each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.remainders import join_remainder, store_with_remainder
from moe_layer.kernels.runtime.launch import cdiv, launch

_BLOCK = 2048


def nesterov_(momentum: Tensor, grad: Tensor, grad_scale: Tensor, beta: float, dtype: torch.dtype) -> Tensor:
    direction, size = torch.empty_like(momentum, dtype=dtype), momentum.numel()
    arguments = (momentum, grad, direction, grad_scale, size, float(beta), _BLOCK)
    launch(moe_nesterov, (cdiv(size, _BLOCK),), grad.device, *arguments, num_warps=8)
    return direction


def descend_(
    weight: Tensor, remainder: Tensor | None, direction: Tensor, grad_scale: Tensor, kept: float, rate: float
) -> None:
    # In a tensor, because `launch` would keep an entry for every value that a schedule gives a number.
    factors = torch.stack([grad_scale, torch.full_like(grad_scale, kept), torch.full_like(grad_scale, rate)]).float()
    arguments = (weight, remainder, direction, factors, weight.numel(), _BLOCK)
    launch(moe_descend, (cdiv(weight.numel(), _BLOCK),), weight.device, *arguments, num_warps=8)


@triton.jit
def moe_nesterov(momenta, grads, directions, grad_scale, size, BETA: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, scale = index < size, tl.load(grad_scale).to(tl.float32)
    if scale == scale:  # NaN skips the step
        grad = tl.load(grads + index, mask=inside).to(tl.float32) * scale
        momentum = BETA * tl.load(momenta + index, mask=inside).to(tl.float32) + (1 - BETA) * grad
        tl.store(momenta + index, momentum, mask=inside)
        tl.store(directions + index, BETA * momentum + (1 - BETA) * grad, mask=inside)
    else:
        tl.store(directions + index, tl.zeros([BLOCK], tl.float32), mask=inside)


@triton.jit
def moe_descend(weights, remainders, directions, factors, size, BLOCK: tl.constexpr):
    grad_scale = tl.load(factors)
    if grad_scale == grad_scale:
        index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = index < size
        weight = tl.load(weights + index, mask=inside)
        if remainders is not None:
            weight = join_remainder(weight, tl.load(remainders + index, mask=inside))
        direction = tl.load(directions + index, mask=inside).to(tl.float32)
        updated = weight * tl.load(factors + 1) - tl.load(factors + 2) * direction
        if remainders is None:
            tl.store(weights + index, updated, mask=inside)
        else:
            store_with_remainder(updated, weights + index, remainders + index, inside)
