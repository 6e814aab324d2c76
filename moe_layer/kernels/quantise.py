"""Rows and weights to FP8, in one pass each. `moe_layer.ops.fp8` is the plain-torch twin."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core import types
from moe_layer.core.types import Fp8
from moe_layer.kernels.runtime.launch import cdiv, kernel_op, launch

BLOCK = tl.constexpr(types.FP8_BLOCK)
_LARGEST = tl.constexpr(types.FP8_LARGEST)
_BLOCKS_A_PROGRAM = 32


def empty_rows(like: Tensor, rows: int, width: int) -> Fp8:
    values = like.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    return Fp8(values, like.new_empty(rows, width // types.FP8_BLOCK, dtype=torch.float32))


def quantise_rows(rows: Tensor, live_rows: Tensor | None = None) -> Fp8:
    """`live_rows` is a number on the device. The rows from there on are neither read nor written."""
    result = empty_rows(rows, *rows.shape)
    _launch_on_rows(rows, *result, live_rows)
    return result


def round_rows(rows: Tensor) -> Tensor:
    """The values that `quantise_rows` stands for, in the dtype of `rows`."""
    rounded = rows.new_empty(rows.shape)
    _launch_on_rows(rows, rounded, None, None)
    return rounded


def dequantise_rows(rows: Fp8, dtype: torch.dtype) -> Tensor:
    out, blocks = torch.empty_like(rows.values, dtype=dtype), rows.scales.numel()
    launch(moe_dequantise_rows, (cdiv(blocks, _BLOCKS_A_PROGRAM),), out.device, *rows, out, blocks, _BLOCKS_A_PROGRAM)
    return out


def _launch_on_rows(rows: Tensor, values: Tensor, scales: Tensor | None, live_rows: Tensor | None) -> None:
    blocks, across = rows.numel() // types.FP8_BLOCK, 1 if live_rows is None else rows.shape[1] // types.FP8_BLOCK
    arguments = rows.contiguous(), values, scales, live_rows, blocks, across, _BLOCKS_A_PROGRAM
    launch(moe_quantise_rows, (cdiv(blocks, _BLOCKS_A_PROGRAM),), rows.device, *arguments)


def quantise_matrices(matrices: Tensor) -> tuple[Fp8, Fp8]:
    values, scales, transposed_values, transposed_scales = _quantise_matrices(matrices.detach())
    return Fp8(values, scales), Fp8(transposed_values, transposed_scales)


@kernel_op("quantise_matrices")
def _quantise_matrices(matrices: Tensor) -> list[Tensor]:
    results, (_, M, N) = _empty_matrices(matrices), matrices.shape
    grid = (results[1].numel(),)
    launch(moe_quantise_weights, grid, matrices.device, matrices, *results, M, N, *matrices.stride(), num_warps=8)
    return results


@_quantise_matrices.register_fake
def _empty_matrices(matrices: Tensor) -> list[Tensor]:
    (E, M, N), results = matrices.shape, []
    for rows, columns in ((M, N), (N, M)):
        results.append(matrices.new_empty(E, rows, columns, dtype=torch.float8_e4m3fn))
        results.append(matrices.new_empty(E, rows // types.FP8_BLOCK, columns // types.FP8_BLOCK, dtype=torch.float32))
    return results


@triton.jit
def scale_for(largest):
    """The least power of two that brings `largest` within e4m3's range, and its inverse."""
    exponent = tl.maximum(((largest * (1 / _LARGEST)).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _my_blocks(blocks, COUNT: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * COUNT + tl.arange(0, COUNT)[:, None]
    return block, block * BLOCK + tl.arange(0, BLOCK)[None, :], block < blocks


@triton.jit(do_not_specialize=["blocks"])
def moe_quantise_rows(rows, values, scales, live_rows, blocks, ACROSS: tl.constexpr, COUNT: tl.constexpr):
    if live_rows is not None:
        blocks = tl.load(live_rows).to(tl.int64) * ACROSS
    if tl.program_id(0).to(tl.int64) * COUNT < blocks:
        block, elements, live = _my_blocks(blocks, COUNT)
        wide = tl.load(rows + elements, live, 0.0).to(tl.float32)
        scale, inverse = scale_for(tl.max(tl.abs(wide), 1, keep_dims=True))
        narrow = (wide * inverse).to(tl.float8e4nv)
        if scales is None:
            tl.store(values + elements, narrow.to(tl.float32) * scale, live)
        else:
            tl.store(values + elements, narrow, live)
            tl.store(scales + block, scale, live)


@triton.jit(do_not_specialize=["blocks"])
def moe_dequantise_rows(values, scales, out, blocks, COUNT: tl.constexpr):
    block, elements, live = _my_blocks(blocks, COUNT)
    tl.store(out + elements, tl.load(values + elements, live).to(tl.float32) * tl.load(scales + block, live), live)


@triton.jit
def moe_quantise_weights(
    matrices,
    values,
    scales,
    transposed_values,
    transposed_scales,
    M: tl.constexpr,
    N: tl.constexpr,
    EXPERT_STRIDE: tl.constexpr,
    ROW_STRIDE: tl.constexpr,
    COLUMN_STRIDE: tl.constexpr,
):
    DOWN: tl.constexpr = M // BLOCK
    ACROSS: tl.constexpr = N // BLOCK
    square = tl.program_id(0).to(tl.int64)
    expert, m, n = square // (DOWN * ACROSS), square // ACROSS % DOWN, square % ACROSS
    row, column = m * BLOCK + tl.arange(0, BLOCK)[:, None], n * BLOCK + tl.arange(0, BLOCK)[None, :]
    wide = tl.load(matrices + expert * EXPERT_STRIDE + row * ROW_STRIDE + column * COLUMN_STRIDE).to(tl.float32)
    scale, inverse = scale_for(tl.max(tl.abs(wide)))
    narrow = (wide * inverse).to(tl.float8e4nv)
    tl.store(values + (expert * M + row) * N + column, narrow)
    tl.store(transposed_values + (expert * N + column) * M + row, narrow)
    tl.store(scales + square, scale)
    tl.store(transposed_scales + (expert * ACROSS + n) * DOWN + m, scale)
