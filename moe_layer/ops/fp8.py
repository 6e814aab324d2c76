"""e4m3 values with a power-of-two scale per block, in plain torch. `kernels.quantise` gives the same bits.

A power of two loses no precision, since e4m3 has an exponent of its own. It also makes dequantising exact, so that
quantising twice changes nothing.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.checks import require
from moe_layer.core.types import FP8_BLOCK, FP8_LARGEST, ExpertWeights, Fp8

_HALF_BLOCK = FP8_BLOCK // 2  # the last block along an axis may be this short


def require_fp8_fits(hidden_size: int, intermediate_size: int) -> None:
    for name, size in (("hidden", hidden_size), ("intermediate", intermediate_size)):
        require(size % _HALF_BLOCK == 0, f"the {name} size", f"a multiple of {_HALF_BLOCK} for fp8", size)


def quantise_rows(rows: Tensor) -> Fp8:
    """[R, N], with a scale for every 128 columns of a row."""
    width = rows.shape[1]
    values, scales = quantise_blocks(F.pad(rows, (0, -width % FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK)), (2,))
    return Fp8(values.flatten(1)[:, :width].contiguous(), scales.squeeze(2))


def dequantise_rows(rows: Fp8, dtype: torch.dtype) -> Tensor:
    halves = rows.values.to(dtype).unflatten(1, (-1, _HALF_BLOCK))
    return halves.mul_(rows.scales.repeat_interleave(2, 1)[:, : halves.shape[1], None]).flatten(1)


def round_rows(rows: Tensor) -> Tensor:
    return dequantise_rows(quantise_rows(rows), rows.dtype)


def quantise_matrices(matrices: Tensor, dtype: torch.dtype, interleaved: bool = False) -> tuple[Fp8, Fp8]:
    """[E, M, N], rounded to `dtype` first, with a scale for every 128 × 128, and its transpose. Both are contiguous.

    If gate and up rows are `interleaved`, each block of the first copy holds its gate rows and then its up rows. The
    up GEMM has no registers to spare for separating them.
    """
    _, M, N = matrices.shape
    values, scales = quantise_blocks(_as_squares(matrices.to(dtype)), (2, 4))
    values, scales = _from_squares(values, M, N), scales.squeeze((2, 4))
    transposed = Fp8(values.mT.contiguous(), scales.mT.contiguous())
    if interleaved:
        values = values.unflatten(1, (-1, _HALF_BLOCK, 2)).transpose(2, 3).flatten(1, 3)
    return Fp8(values.contiguous(), scales.contiguous()), transposed


def dequantise_matrices(matrices: Fp8, dtype: torch.dtype) -> Tensor:
    _, M, N = matrices.values.shape
    return _from_squares(_as_squares(matrices.values.to(dtype)) * matrices.scales[:, :, None, :, None], M, N)


def fp8_copies(
    experts: ExpertWeights, dtype: torch.dtype, interleaved: bool, quantise: Callable[..., tuple[Fp8, Fp8]]
) -> list[tuple[Fp8, Fp8]]:
    """Each weight in FP8 and its transpose, by either backend's `quantise_matrices`."""
    up, down = (projection.weight.data.detach() for projection in experts)
    return [quantise(up, dtype, interleaved), quantise(down, dtype)]


def _as_squares(matrices: Tensor) -> Tensor:
    _, M, N = matrices.shape
    padded = F.pad(matrices, (0, -N % FP8_BLOCK, 0, -M % FP8_BLOCK))
    return padded.unflatten(2, (-1, FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))


def _from_squares(squares: Tensor, rows: int, columns: int) -> Tensor:
    return squares.flatten(3).flatten(1, 2)[:, :rows, :columns]


def quantise_blocks(blocks: Tensor, within: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The values and their scales, of which one serves all along the axes `within`."""
    blocks = blocks.detach().float()
    least = blocks.abs().amax(within, keepdim=True) * (1 / FP8_LARGEST)
    exponent = ((least.view(torch.int32) + 0x7FFFFF) >> 23).clamp(min=1)  # rounds up; zeros get the smallest scale
    scales = (exponent << 23).view(torch.float32)
    return (blocks / scales).to(torch.float8_e4m3fn), scales
