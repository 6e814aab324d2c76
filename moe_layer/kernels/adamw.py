"""AdamW in one pass over memory: the gradient is scaled as it is read, and packed moments exist only in registers."""

import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core import moments as layout
from moe_layer.kernels.remainders import join_remainder, store_with_remainder
from moe_layer.kernels.runtime.launch import cdiv, launch

_BLOCK = 2048
_SQUARE_BITS = tl.constexpr(layout.SQUARE_BITS)
_LAST_SQUARE = tl.constexpr(2**layout.SQUARE_BITS - 1)
_LARGEST_CODE = tl.constexpr(float(layout.LARGEST_CODE))
_RATIO_UNIT = tl.constexpr(layout.RATIO_UNIT)
_DROPPED_BITS = tl.constexpr(layout.DROPPED_BITS)
_SMALLEST_SQUARE = tl.constexpr(layout.SMALLEST_SQUARE)
_FIRST_FACTOR, _SECOND_FACTOR = map(tl.constexpr, layout.HASH_FACTORS)


def update_(
    weight: Tensor,
    grad: Tensor,
    moments: tuple[Tensor, ...],
    remainder: Tensor | None,
    step: Tensor,
    run_starts: Tensor | None,
    factors: Tensor,
    betas: tuple[float, float],
    eps: float,
) -> None:
    """`factors` are those of the gradient, the weight, the first moment, and the root of the second."""
    if weight.numel() == 0:
        return
    first, second = (*moments, None)[:2]
    runs = 1 if run_starts is None else len(run_starts)
    run_length = len(weight.view(-1)) // runs  # `view` raises unless the weight is contiguous
    arguments = (weight, grad, first, second, remainder, factors, step, run_starts, run_length, *betas, eps, _BLOCK)
    launch(moe_adamw, (runs * cdiv(run_length, _BLOCK),), weight.device, *arguments, num_warps=8)


@triton.jit(do_not_specialize_on_alignment=["factors", "step", "run_starts"])
def moe_adamw(
    weights,
    grads,
    first,
    second,
    remainders,
    factors,
    step,
    run_starts,
    run_length,
    BETA1: tl.constexpr,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    grad_scale = tl.load(factors)
    if grad_scale == grad_scale:  # NaN skips the step
        program, blocks = tl.program_id(0).to(tl.int64), (run_length - 1) // BLOCK + 1
        run = program // blocks
        within = program % blocks * BLOCK + tl.arange(0, BLOCK)
        index, inside = run * run_length + within, within < run_length
        weight = tl.load(weights + index, mask=inside)
        if remainders is not None:
            weight = join_remainder(weight, tl.load(remainders + index, mask=inside))
        grad = tl.load(grads + index, mask=inside).to(tl.float32) * grad_scale
        if second is None:
            mean, square = _unpack(tl.load(first + index, mask=inside).to(tl.int32))
        else:
            mean, square = tl.load(first + index, mask=inside), tl.load(second + index, mask=inside)

        mean = BETA1 * mean + (1 - BETA1) * grad
        square = BETA2 * square + (1 - BETA2) * grad * grad
        update = tl.load(factors + 2) * mean / (tl.sqrt(square) * tl.load(factors + 3) + EPS)
        updated = weight * tl.load(factors + 1) - update
        if remainders is None:
            tl.store(weights + index, updated, mask=inside)
        else:
            store_with_remainder(updated, weights + index, remainders + index, inside)

        if second is None:
            stream = tl.load(run_starts + run).to(tl.uint32) + _scramble(tl.load(step).to(tl.uint32))
            noise = _scramble(within.to(tl.uint32) + stream)
            tl.store(first + index, _pack(mean, square, noise).to(tl.int16), mask=inside)
        else:
            tl.store(first + index, mean, mask=inside)
            tl.store(second + index, square, mask=inside)


@triton.jit
def _scramble(bits):
    """A multiply-xorshift hash. Philox would take about as long as the memory traffic does."""
    bits = (bits ^ (bits >> 16)) * _FIRST_FACTOR
    bits = (bits ^ (bits >> 15)) * _SECOND_FACTOR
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
