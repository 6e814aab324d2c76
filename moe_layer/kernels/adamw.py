"""AdamW in one pass over memory: the gradient is scaled as it is read, and packed moments exist only in registers."""

import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core import moments as layout
from moe_layer.kernels.runtime.launch import cdiv, launch

_BLOCK = 2048
_SQUARE_BITS = tl.constexpr(layout.SQUARE_BITS)
_LAST_SQUARE = tl.constexpr(2**layout.SQUARE_BITS - 1)
_LARGEST_CODE = tl.constexpr(float(layout.LARGEST_CODE))
_RATIO_UNIT = tl.constexpr(layout.RATIO_UNIT)
_DROPPED_BITS = tl.constexpr(layout.DROPPED_BITS)
_SMALLEST_SQUARE = tl.constexpr(layout.SMALLEST_SQUARE)


def update_(
    weight: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, ...],
    factors: Tensor,
    step: Tensor,
    seed: int,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """`factors` are those of the gradient, the weight, the first moment, and the root of the second."""
    first, second = (*moments, None)[:2]
    size = len(weight.view(-1))  # raises unless it is contiguous
    arguments = (weight, grad, first, second, factors, step, seed, size, *betas, eps, _BLOCK)
    launch(moe_adamw, (cdiv(size, _BLOCK),), weight.device, *arguments, num_warps=8)


@triton.jit(do_not_specialize=["seed"], do_not_specialize_on_alignment=["factors", "step"])
def moe_adamw(
    weights,
    grads,
    first,
    second,
    factors,
    step,
    seed,
    size,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    grad_scale = tl.load(factors)
    if grad_scale == grad_scale:  # NaN skips the step
        index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = index < size
        weight = tl.load(weights + index, mask=inside)
        grad = tl.load(grads + index, mask=inside) * grad_scale
        if second is None:
            mean, square = _unpack(tl.load(first + index, mask=inside).to(tl.int32))
        else:
            mean, square = tl.load(first + index, mask=inside), tl.load(second + index, mask=inside)

        mean = BETA1 * mean + (1 - BETA1) * grad
        square = BETA2 * square + (1 - BETA2) * grad * grad
        update = tl.load(factors + 2) * mean / (tl.sqrt(square) * tl.load(factors + 3) + EPS)
        tl.store(weights + index, weight * tl.load(factors + 1) - update, mask=inside)

        if second is None:
            stream = _scramble(_scramble(tl.load(step).to(tl.uint32)) + seed.to(tl.uint32))
            noise = _scramble(index.to(tl.uint32) + stream)
            tl.store(first + index, _pack(mean, square, noise).to(tl.int16), mask=inside)
        else:
            tl.store(first + index, mean, mask=inside)
            tl.store(second + index, square, mask=inside)


@triton.jit
def _scramble(bits):
    """A multiply-xorshift hash. Philox would take about as long as the memory traffic does."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def _square_of(code):
    return ((code << _DROPPED_BITS) + _SMALLEST_SQUARE).to(tl.float32, bitcast=True)


@triton.jit
def _unpack(packed):
    square = _square_of(packed & _LAST_SQUARE)
    code = (packed >> _SQUARE_BITS).to(tl.float32)
    return _RATIO_UNIT * code * tl.abs(code) * tl.sqrt(square), square


@triton.jit
def _pack(mean, square, noise):
    """Each half of `noise` rounds one moment."""
    bits = square.to(tl.int32, bitcast=True) - _SMALLEST_SQUARE + ((noise >> 16).to(tl.int32) << (_DROPPED_BITS - 16))
    square_code = tl.minimum(tl.maximum(bits >> _DROPPED_BITS, 0), _LAST_SQUARE)
    units = tl.abs(mean) * tl.rsqrt(_square_of(square_code)) * (1 / _RATIO_UNIT)
    below = tl.floor(tl.sqrt(units))
    chance = (noise & 0xFFFF).to(tl.float32) * (1 / 65536)
    code = tl.minimum(below + (chance * (2 * below + 1) < units - below * below).to(tl.float32), _LARGEST_CODE)
    return (tl.where(mean < 0, -code, code).to(tl.int32) << _SQUARE_BITS) | square_code
