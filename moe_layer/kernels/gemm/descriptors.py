"""How TMA sees our tensors. Each view returns a descriptor's shape, strides and box."""

import functools

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

View = tuple[list[int], list[int], list[int]]
_ORIGIN = tl.constexpr(2**30)


def suits_tma(tensor: Tensor) -> bool:
    """One of the last two axes is contiguous, and every row starts on 16 bytes."""
    return tensor.data_ptr() % 16 == 0 and _strides_suit(tensor.stride(), tensor.itemsize)


@functools.cache
def _strides_suit(strides: tuple[int, ...], itemsize: int) -> bool:
    *outer, last = strides if len(strides) == 2 or strides[2] == 1 else (strides[0], strides[2], strides[1])
    return last == 1 and all(stride > 0 and stride * itemsize % 16 == 0 for stride in outer)


class Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """`suits_tma` has checked already, in a tenth of the time."""


def ragged(rows: Tensor, box: list[int]) -> View:
    """Rows, clipped by the hardware at any end that a kernel names: the trick of `triton.tools.ragged_tma`.

    Coordinates [O, end, O - (end - row)] add up to `row`, as the first stride wraps around 2⁶⁴; and the third axis,
    O long, ends exactly at `end`.
    """
    stride = rows.stride(0)
    return [0x7FFF0000, 0x7FFF0000, _ORIGIN.value, rows.shape[1]], [2**34 - stride, stride, stride, 1], [1, 1, *box]


@triton.jit
def ragged_at(row, end, column):
    return [_ORIGIN, end, row - end + _ORIGIN, column]


def per_expert(matrices: Tensor, box: list[int]) -> View:
    """[E, M, N], with the last two axes and `box` swapped if it is stored transposed."""
    (E, M, N), (expert, row, column) = matrices.shape, matrices.stride()
    if column == 1:
        return [E, M, N], [expert, row, 1], [1, *box]
    return [E, N, M], [expert, column, 1], [1, box[1], box[0]]


def gate_and_up(weights: Tensor, box: list[int]) -> View:
    """[E, 2I, H] as [E, 2, I, H], so that one box holds gate rows and the matching up rows."""
    (E, N, H), (expert, row, _) = weights.shape, weights.stride()
    return [E, 2, N // 2, H], [expert, N // 2 * row, row, 1], [1, 2, box[0] // 2, box[1]]
