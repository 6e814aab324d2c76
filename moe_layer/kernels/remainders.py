"""An fp32 number as a 16-bit weight and its remainder. core/remainders.py has the format and the torch twins."""

import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core.remainders import QUIET_NAN
from moe_layer.kernels.runtime.launch import cdiv, launch

_BLOCK = 2048
_QUIET_NAN = tl.constexpr(QUIET_NAN)


def split_(values: Tensor, weights: Tensor, remainders: Tensor) -> None:
    """All three are contiguous, and do not overlap."""
    _convert(values, weights, remainders, splits=True)


def join_(values: Tensor, weights: Tensor, remainders: Tensor) -> None:
    _convert(values, weights, remainders, splits=False)


def _convert(values: Tensor, weights: Tensor, remainders: Tensor, *, splits: bool) -> None:
    arguments = (values, weights, remainders, values.numel(), splits, _BLOCK)
    launch(moe_halves, (cdiv(values.numel(), _BLOCK),), values.device, *arguments, num_warps=8)


@triton.jit
def moe_halves(values, weights, remainders, size, SPLITS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < size
    if SPLITS:
        store_with_remainder(tl.load(values + index, mask=inside), weights + index, remainders + index, inside)
    else:
        value = join_remainder(tl.load(weights + index, mask=inside), tl.load(remainders + index, mask=inside))
        tl.store(values + index, value, mask=inside)


@triton.jit
def join_remainder(weight, remainder):
    if remainder.dtype == tl.int16:
        bits, low = weight.to(tl.int16, bitcast=True).to(tl.int32) << 16, remainder.to(tl.int32)
        value = (bits + tl.where(bits << 1 == 0, tl.maximum(low, 0), low)).to(tl.float32, bitcast=True)
    else:
        value = weight.to(tl.float32) + remainder
    return value


@triton.jit
def store_with_remainder(value, weights, remainders, inside):
    if remainders.dtype.element_ty == tl.int16:
        bits = tl.where(value == value, value.to(tl.int32, bitcast=True), _QUIET_NAN)
        high = (bits + 0x8000) >> 16
        tl.store(weights, high.to(tl.int16).to(tl.bfloat16, bitcast=True), mask=inside)
        tl.store(remainders, (bits - (high << 16)).to(tl.int16), mask=inside)
    else:
        rounded = value.to(tl.float16)
        tl.store(weights, rounded, mask=inside)
        tl.store(remainders, value - rounded.to(tl.float32), mask=inside)
