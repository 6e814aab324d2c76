"""e4m3 values with a power-of-two scale per block, in plain torch. `kernels.quantise` gives the same bits.

A power of two loses no precision, since e4m3 has an exponent of its own. It also makes dequantising exact, so that
quantising twice changes nothing.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from moe_layer.core.checks import require
from moe_layer.core.types import FP8_BLOCK, FP8_LARGEST, ExpertWeights, Fp8


def require_fp8_fits(hidden_size: int, intermediate_size: int, *, biased: bool, interleaved: bool) -> None:
    for name, size in (("hidden", hidden_size), ("intermediate", intermediate_size)):
        require(size % FP8_BLOCK == 0, f"the {name} size", f"a multiple of {FP8_BLOCK} for fp8", size)
    if biased or interleaved:
        raise ValueError(f"fp8 cannot run experts {'with biases' if biased else 'whose gate and up are interleaved'}")


def quantise_rows(rows: Tensor) -> Fp8:
    """[R, N], with a scale for every 128 columns of a row."""
    values, scales = _quantise(rows.unflatten(1, (-1, FP8_BLOCK)), (2,))
    return Fp8(values.flatten(1), scales.squeeze(2))


def dequantise_rows(rows: Fp8, dtype: torch.dtype) -> Tensor:
    return rows.values.to(dtype).unflatten(1, (-1, FP8_BLOCK)).mul_(rows.scales[..., None]).flatten(1)


def round_rows(rows: Tensor) -> Tensor:
    return dequantise_rows(quantise_rows(rows), rows.dtype)


def quantise_matrices(matrices: Tensor) -> tuple[Fp8, Fp8]:
    """[E, M, N] with a scale for every 128 × 128, and its transpose. Both are contiguous."""
    values, scales = _quantise(_as_squares(matrices), (2, 4))
    values, scales = values.reshape(matrices.shape), scales.squeeze((2, 4))
    return Fp8(values.contiguous(), scales.contiguous()), Fp8(values.mT.contiguous(), scales.mT.contiguous())


def dequantise_matrices(matrices: Fp8, dtype: torch.dtype) -> Tensor:
    return (_as_squares(matrices.values.to(dtype)) * matrices.scales[:, :, None, :, None]).view(matrices.values.shape)


def fp8_copies(
    experts: ExpertWeights, dtype: torch.dtype, quantise: Callable[[Tensor], tuple[Fp8, Fp8]]
) -> list[tuple[Fp8, Fp8]]:
    """Each weight in FP8 and its transpose, by either backend's `quantise_matrices`."""
    return [quantise(projection.weight.data.detach().to(dtype)) for projection in experts]


def _as_squares(matrices: Tensor) -> Tensor:
    return matrices.unflatten(2, (-1, FP8_BLOCK)).unflatten(1, (-1, FP8_BLOCK))


def _quantise(blocks: Tensor, within: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    blocks = blocks.detach().float()
    least = blocks.abs().amax(within, keepdim=True) * (1 / FP8_LARGEST)
    exponent = ((least.view(torch.int32) + 0x7FFFFF) >> 23).clamp(min=1)  # rounds up; zeros get the smallest scale
    scales = (exponent << 23).view(torch.float32)
    return (blocks / scales).to(torch.float8_e4m3fn), scales
