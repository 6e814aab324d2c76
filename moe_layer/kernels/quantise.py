"""Rows and weights to FP8, in one pass each. `moe_layer.ops.fp8` is the plain-torch twin."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core import types
from moe_layer.core.custom_ops import kernel_op
from moe_layer.core.types import Fp8
from moe_layer.kernels.runtime.launch import cdiv, launch

BLOCK, _LARGEST = tl.constexpr(types.FP8_BLOCK), tl.constexpr(types.FP8_LARGEST)
_BLOCKS_A_TURN = tl.constexpr(32)
_MOST_PROGRAMS = 8192  # they take turns, since starting one for each of a worst case's dead rows is not free
_DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def empty_rows(like: Tensor, rows: int, width: int) -> Fp8:
    values = like.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    return Fp8(values, like.new_empty(rows, _blocks_in(width), dtype=torch.float32))


def quantise_rows(rows: Tensor, live_rows: Tensor | None = None, row_of_pair: Tensor | None = None) -> Fp8:
    """Rows that no GEMM will read are neither read nor written, if one of two arguments names them.

    Args:
        live_rows: a number on the device, from which on all rows are dead.
        row_of_pair: for rows that are tokens, of which those that have no pair are dead.
    """
    result = empty_rows(rows, *rows.shape)
    _launch_on_blocks(moe_quantise_rows, rows, row_of_pair, rows.contiguous(), *result, live_rows)
    return result


def round_rows(rows: Tensor) -> Tensor:
    """The values that `quantise_rows` stands for, in the dtype of `rows`."""
    rounded = rows.new_empty(rows.shape)
    _launch_on_blocks(moe_quantise_rows, rows, None, rows.contiguous(), rounded, None, None)
    return rounded


def dequantise_rows(rows: Fp8, dtype: torch.dtype, row_of_pair: Tensor | None = None) -> Tensor:
    """With `row_of_pair`, tokens that have no pair are neither read nor written."""
    out = torch.empty_like(rows.values, dtype=dtype)
    _launch_on_blocks(moe_dequantise_rows, out, row_of_pair, *rows, out)
    return out


def _launch_on_blocks(kernel: Any, like: Tensor, row_of_pair: Tensor | None, *tensors: Tensor | None) -> None:
    blocks, top_k = len(like) * _blocks_in(like.shape[1]), 1 if row_of_pair is None else row_of_pair.shape[1]
    programs = min(cdiv(blocks, _BLOCKS_A_TURN.value), _MOST_PROGRAMS)
    launch(kernel, (programs,), like.device, *tensors, row_of_pair, blocks, like.shape[1], top_k)


def _blocks_in(size: int) -> int:
    return (size + types.FP8_BLOCK - 1) // types.FP8_BLOCK


def quantise_matrices(matrices: Tensor, dtype: torch.dtype, interleaved: bool = False) -> tuple[Fp8, Fp8]:
    """Master weights are rounded to `dtype` on the way, so they give what a copy in that dtype would."""
    values, scales, transposed_values, transposed_scales = _quantise_matrices(matrices.detach(), dtype, interleaved)
    return Fp8(values, scales), Fp8(transposed_values, transposed_scales)


def launch_on_matrices(matrices: Tensor, dtype: torch.dtype, interleaved: bool) -> list[Tensor]:
    results, (_, M, N) = _empty_matrices(matrices), matrices.shape
    arguments = matrices, *results, M, N, *matrices.stride(), _DTYPES[dtype], interleaved
    launch(moe_quantise_weights, (results[1].numel(),), matrices.device, *arguments, num_warps=8)
    return results


def _empty_matrices(matrices: Tensor) -> list[Tensor]:
    (E, M, N), results = matrices.shape, []
    for rows, columns in ((M, N), (N, M)):
        results.append(matrices.new_empty(E, rows, columns, dtype=torch.float8_e4m3fn))
        results.append(matrices.new_empty(E, _blocks_in(rows), _blocks_in(columns), dtype=torch.float32))
    return results


_quantise_matrices = kernel_op("quantise_matrices")(launch_on_matrices)
_quantise_matrices.register_fake(lambda matrices, *_: _empty_matrices(matrices))


@triton.jit
def scale_for(largest):
    """The least power of two that brings `largest` within e4m3's range, and its inverse."""
    exponent = tl.maximum(((largest * (1 / _LARGEST)).to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23, 1)
    return (exponent << 23).to(tl.float32, bitcast=True), ((254 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _blocks_of(turn, row_of_pair, blocks, WIDTH: tl.constexpr, K: tl.constexpr):
    """A turn's blocks and their elements, each with its mask. The last block of a row may be short."""
    ACROSS: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    block = tl.cast(turn, tl.int64) * _BLOCKS_A_TURN + tl.arange(0, _BLOCKS_A_TURN)[:, None]
    elements, live = block * BLOCK + tl.arange(0, BLOCK)[None, :], block < blocks
    if row_of_pair is not None:
        slots = tl.arange(0, triton.next_power_of_2(K))[None, :]
        rows = tl.load(row_of_pair + block // ACROSS * K + slots, live & (slots < K), -1)
        live = tl.max(rows, 1, keep_dims=True) >= 0
    inside = live
    if ACROSS * BLOCK > WIDTH:
        column = (block % ACROSS).to(tl.int32) * BLOCK + tl.arange(0, BLOCK)[None, :]
        elements, inside = block // ACROSS * WIDTH + column, live & (column < WIDTH)
    return block, live, elements, inside


@triton.jit(do_not_specialize=["blocks"])
def moe_quantise_rows(rows, values, scales, live_rows, row_of_pair, blocks, WIDTH: tl.constexpr, K: tl.constexpr):
    if live_rows is not None:
        blocks = tl.load(live_rows).to(tl.int64) * ((WIDTH + BLOCK - 1) // BLOCK)
    for turn in range(tl.program_id(0), tl.cdiv(blocks, _BLOCKS_A_TURN), tl.num_programs(0)):
        block, live, elements, inside = _blocks_of(turn, row_of_pair, blocks, WIDTH, K)
        wide = tl.load(rows + elements, inside, 0.0).to(tl.float32)
        scale, inverse = scale_for(tl.max(tl.abs(wide), 1, keep_dims=True))
        narrow = (wide * inverse).to(tl.float8e4nv)
        if scales is None:
            tl.store(values + elements, narrow.to(tl.float32) * scale, inside)
        else:
            tl.store(values + elements, narrow, inside)
            tl.store(scales + block, scale, live)


@triton.jit(do_not_specialize=["blocks"])
def moe_dequantise_rows(values, scales, out, row_of_pair, blocks, WIDTH: tl.constexpr, K: tl.constexpr):
    for turn in range(tl.program_id(0), tl.cdiv(blocks, _BLOCKS_A_TURN), tl.num_programs(0)):
        block, live, elements, inside = _blocks_of(turn, row_of_pair, blocks, WIDTH, K)
        wide = tl.load(values + elements, inside).to(tl.float32)
        tl.store(out + elements, wide * tl.load(scales + block, live), inside)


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
    DTYPE: tl.constexpr,
    INTERLEAVED: tl.constexpr,
):
    DOWN: tl.constexpr = (M + BLOCK - 1) // BLOCK
    ACROSS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    square = tl.program_id(0).to(tl.int64)
    expert, m, n = square // (DOWN * ACROSS), square // ACROSS % DOWN, square % ACROSS
    row, column = m * BLOCK + tl.arange(0, BLOCK)[:, None], n * BLOCK + tl.arange(0, BLOCK)[None, :]
    sources = matrices + expert * EXPERT_STRIDE + row * ROW_STRIDE + column * COLUMN_STRIDE
    inside = None if DOWN * BLOCK == M and ACROSS * BLOCK == N else (row < M) & (column < N)
    wide = (tl.load(sources) if inside is None else tl.load(sources, inside, 0.0)).to(DTYPE).to(tl.float32)
    scale, inverse = scale_for(tl.max(tl.abs(wide)))
    narrow = (wide * inverse).to(tl.float8e4nv)
    place = m * BLOCK + row % 2 * (BLOCK // 2) + row % BLOCK // 2 if INTERLEAVED else row
    tl.store(values + (expert * M + place) * N + column, narrow, inside)
    tl.store(transposed_values + (expert * N + column) * M + row, narrow, inside)
    tl.store(scales + square, scale)
    tl.store(transposed_scales + (expert * ACROSS + n) * DOWN + m, scale)
