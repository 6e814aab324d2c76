"""The memory-bound kernels: copying, summing and dotting rows. Sums are in fp32 and in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.runtime.launch import cdiv, launch, next_power_of_2
from moe_layer.kernels.sort import NO_ROOM


def combine(rows: Tensor, row_of_pair: Tensor, weights: Tensor | None = None) -> Tensor:
    """out[t] = Σₖ weights[t, k] · rows[row_of_pair[t, k]]."""
    (T, K), H = row_of_pair.shape, rows.shape[1]
    out, block = rows.new_empty(T, H), _column_block(H)
    launch(moe_combine, (T * cdiv(H, block),), out.device, rows, row_of_pair, weights, out, H, K, block, num_warps=2)
    return out


def combine_sparse(rows: Tensor, row_of_pair: Tensor, weights: Tensor | None = None) -> Tensor:
    """`combine` for other ranks' tokens, which have few rows here. One that has none is not written."""
    (T, K), H = row_of_pair.shape, rows.shape[1]
    out, block = rows.new_empty(T, H), min(next_power_of_2(H), 2048 if H % 2048 == 0 else 1024)
    arguments = rows, row_of_pair, weights, out, H, K, next_power_of_2(K), block
    launch(moe_combine_sparse, (T * cdiv(H, block),), out.device, *arguments, num_warps=2)
    return out


def sum_slots(slots: Tensor, expert_ids: Tensor, experts_per_rank: int, out: Tensor) -> None:
    """out[t] = the sum of slots[r · T + t] over the ranks r that hold one of the token's experts."""
    (T, K), H = expert_ids.shape, out.shape[1]
    block = _column_block(H)
    arguments = slots, expert_ids, out, T, H, K, next_power_of_2(K), experts_per_rank, len(slots) // T, block
    launch(moe_sum_slots, (T * cdiv(H, block),), out.device, *arguments, num_warps=2)


def gather_rows(source: Tensor, index: Tensor, top_k: int = 1, weights: Tensor | None = None) -> Tensor:
    """out[r] = weights[index[r]] · source[index[r] // top_k], and zeros where the index is negative."""
    R, H = index.shape[0], source.shape[1]
    out, block = source.new_empty(R, H), _column_block(H)
    grid = (cdiv(R, 8) * cdiv(H, block),)
    launch(moe_gather_rows, grid, out.device, source, index, weights, out, R, H, top_k, block)
    return out


def pair_dots(tokens: Tensor, rows: Tensor, row_of_pair: Tensor) -> Tensor:
    """out[t, k] = ⟨tokens[t], rows[row_of_pair[t, k]]⟩ in fp32, and zero where the pair has no row."""
    K, H = row_of_pair.shape[1], rows.shape[1]
    out = rows.new_empty(row_of_pair.shape, dtype=torch.float32)
    launch(
        moe_pair_dots, (out.numel(),), out.device, tokens, rows, row_of_pair, out, H, K, _column_block(H), num_warps=2
    )
    return out


def pair_sums(rows: Tensor, row_of_pair: Tensor) -> Tensor:
    """out[t, k] = the sum of the short row rows[row_of_pair[t, k]], and zero where the pair has no row."""
    out, width = rows.new_empty(row_of_pair.shape), rows.shape[1]
    block = next_power_of_2(width)
    height = max(2048 // block, 1)
    launch(
        moe_pair_sums,
        (cdiv(out.numel(), height),),
        out.device,
        rows,
        row_of_pair,
        out,
        out.numel(),
        width,
        height,
        block,
    )
    return out


def group_sums(
    source: Tensor,
    offsets: Tensor,
    index: Tensor | None = None,
    top_k: int = 1,
    weights: Tensor | None = None,
    *,
    small_groups: bool = False,
) -> Tensor:
    """out[g] = the sum of rows offsets[g] to offsets[g + 1] of `source`, or of `gather_rows(source, index, ...)`."""
    G, H = offsets.shape[0] - 1, source.shape[1]
    out = source.new_empty(G, H)
    wide = 128 if G * H >= 2**16 else 32  # a rank's few experts must still fill the GPU
    height, block = (4, _column_block(H)) if small_groups else (8192 // wide, wide)
    grid = (G * cdiv(H, block),)
    launch(moe_group_sums, grid, out.device, source, offsets, index, weights, out, H, top_k, height, block)
    return out


def _column_block(width: int) -> int:
    return min(next_power_of_2(width), 512)


@triton.jit
def _my_row_and_columns(H: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is flat because only its first axis may exceed 65,535."""
    blocks: tl.constexpr = (H + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _load_rows(source, index, weights, row, live, column, H: tl.constexpr, K: tl.constexpr):
    if index is not None:
        pair = tl.load(index + row, live, -1)
        row, live = pair // K, pair >= 0
    values = tl.load(
        source + row.to(tl.int64)[:, None] * H + column[None, :], live[:, None] & (column < H)[None, :], 0.0
    )
    if weights is not None:
        values = values * tl.load(weights + pair, live, 0.0)[:, None]
    return values


@triton.jit
def moe_combine(rows, row_of_pair, weights, out, H: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr):
    token, column = _my_row_and_columns(H, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(K):
        row = tl.load(row_of_pair + token * K + slot)
        weight = 1.0 if weights is None else tl.load(weights + token * K + slot)
        weight = tl.where(row >= 0, weight, tl.where(row == NO_ROOM, float("nan"), 0.0))
        live = column < tl.where(row >= 0, H, 0)
        total += weight * tl.load(rows + row.to(tl.int64) * H + column, live, 0.0).to(tl.float32)
    tl.store(out + token * H + column, total, column < H)


@triton.jit
def moe_combine_sparse(
    rows,
    row_of_pair,
    weights,
    out,
    H: tl.constexpr,
    K: tl.constexpr,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, column = _my_row_and_columns(H, BLOCK)
    slots = tl.arange(0, SLOTS)
    sources = tl.load(row_of_pair + token * K + slots, slots < K, -1)
    slot = tl.min(tl.where(sources >= 0, slots, K))
    if slot < K:
        total = tl.zeros((BLOCK,), tl.float32)
        while slot < K:  # the live slots, in order
            row = tl.max(tl.where(slots == slot, sources, -1)).to(tl.int64)
            weight = 1.0 if weights is None else tl.load(weights + token * K + slot)
            total += weight * tl.load(rows + row * H + column, column < H).to(tl.float32)
            slot = tl.min(tl.where((sources >= 0) & (slots > slot), slots, K))
        tl.store(out + token * H + column, total, column < H)


@triton.jit(do_not_specialize=["tokens"])
def moe_sum_slots(
    slots,
    expert_ids,
    out,
    tokens,
    H: tl.constexpr,
    K: tl.constexpr,
    CHOICES: tl.constexpr,
    HELD: tl.constexpr,
    RANKS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, column = _my_row_and_columns(H, BLOCK)
    choices = tl.arange(0, CHOICES)
    ids = tl.load(expert_ids + token * K + choices, choices < K, -1)
    owners = tl.where(ids >= 0, ids // HELD, -1)
    total = tl.zeros((BLOCK,), tl.float32)
    for rank in tl.static_range(RANKS):
        live = column < tl.max(tl.where(owners == rank, H, 0))
        total += tl.load(slots + (rank * tokens + token) * H + column, live, 0.0).to(tl.float32)
    tl.store(out + token * H + column, total, column < H)


@triton.jit(do_not_specialize=["rows"])
def moe_gather_rows(source, index, weights, out, rows, H: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr):
    eighth, column = _my_row_and_columns(H, BLOCK)
    row = eighth * 8 + tl.arange(0, 8)
    values = _load_rows(source, index, weights, row, row < rows, column, H, K)
    tl.store(out + row[:, None] * H + column[None, :], values, (row < rows)[:, None] & (column < H)[None, :])


@triton.jit
def moe_pair_dots(tokens, rows, row_of_pair, out, H: tl.constexpr, K: tl.constexpr, BLOCK: tl.constexpr):
    pair = tl.program_id(0).to(tl.int64)
    row = tl.load(row_of_pair + pair).to(tl.int64)
    total = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, H, BLOCK):
        column = first + tl.arange(0, BLOCK)
        live = column < tl.where(row >= 0, H, 0)
        left = tl.load(tokens + pair // K * H + column, live, 0.0).to(tl.float32)
        total += left * tl.load(rows + row * H + column, live, 0.0).to(tl.float32)
    tl.store(out + pair, tl.sum(total))


@triton.jit(do_not_specialize=["pairs"])
def moe_pair_sums(rows, row_of_pair, out, pairs, H: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr):
    pair = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT)
    values = _load_rows(rows, row_of_pair, None, pair, pair < pairs, tl.arange(0, BLOCK), H, 1)
    tl.store(out + pair, tl.sum(values, 1), pair < pairs)


@triton.jit
def moe_group_sums(
    source, offsets, index, weights, out, H: tl.constexpr, K: tl.constexpr, HEIGHT: tl.constexpr, BLOCK: tl.constexpr
):
    group, column = _my_row_and_columns(H, BLOCK)
    end = tl.load(offsets + group + 1)
    total = tl.zeros((HEIGHT, BLOCK), tl.float32)
    for first in range(tl.load(offsets + group), end, HEIGHT):
        row = first + tl.arange(0, HEIGHT)
        total += _load_rows(source, index, weights, row, row < end, column, H, K).to(tl.float32)
    tl.store(out + group * H + column, tl.sum(total, 0), column < H)
