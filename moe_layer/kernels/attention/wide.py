"""Backward for heads that are too wide for a tile and its gradients to stay on one multiprocessor.

With such heads a score costs far more to compute than to store. So one kernel writes the probabilities and the scores'
gradients of a chunk of queries to scratch, and each gradient is then a plain product over the blocks within the spans.
A row of the scratch is one token of one query head. The heads that share keys lie side by side.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.attention.key_order import span_ends
from moe_layer.kernels.attention.plan import Heads
from moe_layer.kernels.runtime.launch import cdiv, launch

SCRATCH_BYTES = 2**30
_TILE = tl.constexpr(128)  # rows, and keys
_STEP = tl.constexpr(64)  # of each product's sum
_SHARES = tl.constexpr(4)  # programs that take turns at a tile's blocks of keys, to fill the GPU with few tiles
_QUERY_COLUMNS, _DELTA_ROWS = tl.constexpr(256), tl.constexpr(8)
_LOG2_E = tl.constexpr(1.4426950408889634)


class _Chunk(NamedTuple):
    """Its scratch is [B, key heads, tokens × the heads that share keys, S rounded up to tiles]."""

    first_token: int
    tokens: int  # a multiple of the tile, which may reach past the end
    length: int  # S


def backward(
    dout: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    starts: Tensor,
    scale: float,
    softcap: float | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    delta: Tensor,
) -> None:
    """As `run.backward`. The three gradients have a token's heads side by side."""
    heads, (B, S), device, tile = Heads.of(query, value), starts.shape, starts.device, _TILE.value
    dout, query, key, value, out = (x.transpose(1, 2).contiguous() for x in (dout, query, key, value, out))
    group, sequences, padded = heads.queries // heads.keys, B * heads.keys, cdiv(S, tile) * tile
    sizes, statistics = (heads.keys, group), (lse.shape[2], heads.pack)
    tiles_that_fit = SCRATCH_BYTES // (2 * query.itemsize * B * heads.queries * padded * tile)
    tokens = min(max(tiles_that_fit, 1) * tile, padded)
    weights, dscores = query.new_empty(2, sequences, tokens * group, padded)
    dk_sum, dv_sum = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
    ends, row_tiles = span_ends(starts), tokens * group // tile

    grid = (cdiv(S * group, _DELTA_ROWS.value), sequences)
    launch(moe_attention_delta, grid, device, out, dout, delta.zero_(), S, *statistics, *sizes, heads.value_width)
    for first in range(0, S, tokens):
        chunk, options = _Chunk(first, tokens, S), {"num_warps": 8, "num_stages": 4}
        tensors = query, key, value, dout, lse, delta, starts, weights, dscores
        constants = *statistics, *sizes, heads.width, heads.value_width, softcap
        grid = (row_tiles * _SHARES.value, sequences)
        launch(moe_attention_scores, grid, device, *tensors, scale, *chunk, *constants, **options)
        grid = (row_tiles * cdiv(heads.width, _QUERY_COLUMNS.value), sequences)
        operands = dscores, key, starts, dq, scale
        launch(moe_attention_query_sums, grid, device, *operands, *chunk, *sizes, heads.width, **options)
        for factors, rows, total in ((dscores, query, dk_sum), (weights, dout, dv_sum)):
            grid = (min(first + tokens, padded) // tile * cdiv(rows.shape[3], tile), sequences)
            arguments = factors, rows, ends, total, *chunk, *sizes, rows.shape[3]
            launch(moe_attention_key_sums, grid, device, *arguments, num_warps=4, num_stages=3)
    torch.mul(dk_sum.transpose(1, 2), scale, out=dk)
    dv.copy_(dv_sum.transpose(1, 2))


@triton.jit
def _places(rows, length, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr):
    """Where this sequence's rows lie among the [B, S, heads] of a tensor. Those past the end repeat the last token."""
    row, head = tl.program_id(1) // KEY_HEADS, tl.program_id(1) % KEY_HEADS
    tokens = row.to(tl.int64) * length + tl.minimum(rows // GROUP, length - 1)
    return (tokens * KEY_HEADS + head) * GROUP + rows % GROUP


@triton.jit
def _statistics_at(rows, padded, PACK: tl.constexpr, GROUP: tl.constexpr):
    """Offsets into a tensor of `Heads.statistics_shape`."""
    packs = tl.program_id(1).to(tl.int64) * (GROUP // PACK) + rows % GROUP // PACK
    return (packs * padded + rows // GROUP) * PACK + rows % PACK


@triton.jit
def _scratch_at(rows, keys, first_token, tokens, length, GROUP: tl.constexpr):
    """Offsets into a chunk's scratch."""
    rows = tl.program_id(1).to(tl.int64) * tokens * GROUP + (rows - first_token * GROUP)
    return rows[:, None] * (tl.cdiv(length, _TILE) * _TILE) + keys[None, :]


@triton.jit
def _columns_of(x, places, columns, WIDTH: tl.constexpr):
    return tl.load(x + places[:, None] * WIDTH + columns[None, :], (columns < WIDTH)[None, :], 0.0)


@triton.jit
def _pair_products(left, left_places, right, right_places, WIDTH: tl.constexpr):
    total = tl.zeros((_TILE, _TILE), tl.float32)
    for first in range(0, WIDTH, _STEP):
        columns = first + tl.arange(0, _STEP)
        others = _columns_of(right, right_places, columns, WIDTH)
        total = tl.dot(_columns_of(left, left_places, columns, WIDTH), tl.trans(others), total)
    return total


@triton.jit
def _keys_of_tile(starts, top, length, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr):
    """The first key that a tile of rows sees, and the one after its last. A tile past the end sees none."""
    starts += tl.program_id(1) // KEY_HEADS * length
    first = tl.load(starts + top // GROUP, top // GROUP < length, length + _TILE)
    return first, tl.minimum((top + _TILE - 1) // GROUP + 1, length)


@triton.jit(do_not_specialize=["length", "padded"])
def moe_attention_delta(
    out, dout, delta, length, padded, PACK: tl.constexpr, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, V: tl.constexpr
):
    rows = tl.program_id(0) * _DELTA_ROWS + tl.arange(0, _DELTA_ROWS)
    places, total = _places(rows, length, KEY_HEADS, GROUP), tl.zeros((_DELTA_ROWS, _TILE), tl.float32)
    for first in tl.static_range(0, V, _TILE):
        columns = first + tl.arange(0, _TILE)
        total += _columns_of(out, places, columns, V).to(tl.float32) * _columns_of(dout, places, columns, V)
    tl.store(delta + _statistics_at(rows, padded, PACK, GROUP), tl.sum(total, 1), rows < length * GROUP)


@triton.jit(do_not_specialize=["first_token", "tokens", "length", "padded"])
def moe_attention_scores(
    query,
    key,
    value,
    dout,
    lse,
    delta,
    starts,
    weights,
    dscores,
    scale,
    first_token,
    tokens,
    length,
    padded,
    PACK: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    V: tl.constexpr,
    SOFTCAP: tl.constexpr,
):
    """Fills whole tiles, with zeros outside the spans. `dscores` lacks the scale."""
    top = first_token * GROUP + tl.program_id(0) // _SHARES * _TILE
    rows = top + tl.arange(0, _TILE)
    places, exists = _places(rows, length, KEY_HEADS, GROUP), rows < length * GROUP
    lows = tl.load(starts + tl.program_id(1) // KEY_HEADS * length + rows // GROUP, exists, length + _TILE)
    log_masses = tl.load(lse + _statistics_at(rows, padded, PACK, GROUP), exists, 0.0)
    deltas = tl.load(delta + _statistics_at(rows, padded, PACK, GROUP), exists, 0.0)
    first_key, end = _keys_of_tile(starts, top, length, KEY_HEADS, GROUP)
    for block in range(first_key // _TILE + tl.program_id(0) % _SHARES, tl.cdiv(end, _TILE), _SHARES):
        keys = block * _TILE + tl.arange(0, _TILE)
        key_places = _places(keys, length, KEY_HEADS, 1)
        logits = _pair_products(query, places, key, key_places, D) * scale
        if SOFTCAP is not None:
            capped = 1 - 2 / (tl.exp2(logits * (2 * _LOG2_E / SOFTCAP)) + 1)
            logits = capped * SOFTCAP
        is_seen = (keys[None, :] >= lows[:, None]) & (keys[None, :] <= (rows // GROUP)[:, None])
        shares = tl.exp2(tl.where(is_seen, logits * _LOG2_E - log_masses[:, None], float("-inf")))
        scratch = _scratch_at(rows, keys, first_token, tokens, length, GROUP)
        tl.store(weights + scratch, shares.to(weights.dtype.element_ty))
        if SOFTCAP is not None:
            shares *= 1 - capped * capped
        dshares = _pair_products(dout, places, value, key_places, V)
        tl.store(dscores + scratch, (shares * (dshares - deltas[:, None])).to(dscores.dtype.element_ty))


@triton.jit(do_not_specialize=["first_token", "tokens", "length"])
def moe_attention_query_sums(
    dscores,
    key,
    starts,
    dq,
    scale,
    first_token,
    tokens,
    length,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
):
    PARTS: tl.constexpr = (D + _QUERY_COLUMNS - 1) // _QUERY_COLUMNS
    top = first_token * GROUP + tl.program_id(0) // PARTS * _TILE
    rows, columns = top + tl.arange(0, _TILE), tl.program_id(0) % PARTS * _QUERY_COLUMNS + tl.arange(0, _QUERY_COLUMNS)
    first_key, end = _keys_of_tile(starts, top, length, KEY_HEADS, GROUP)
    total = tl.zeros((_TILE, _QUERY_COLUMNS), tl.float32)
    for block in range(first_key // _STEP, tl.cdiv(end, _STEP)):
        keys = block * _STEP + tl.arange(0, _STEP)
        factors = tl.load(dscores + _scratch_at(rows, keys, first_token, tokens, length, GROUP))
        total = tl.dot(factors, _columns_of(key, _places(keys, length, KEY_HEADS, 1), columns, D), total)
    targets = dq + _places(rows, length, KEY_HEADS, GROUP)[:, None] * D + columns[None, :]
    tl.store(
        targets, (total * scale).to(dq.dtype.element_ty), (rows < length * GROUP)[:, None] & (columns < D)[None, :]
    )


@triton.jit(do_not_specialize=["first_token", "tokens", "length"])
def moe_attention_key_sums(
    scratch, x, ends, sums, first_token, tokens, length, KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr
):
    """Adds scratchᵀ · x over the chunk's queries that see a tile of keys. One program adds to each sum at a time."""
    PARTS: tl.constexpr = (D + _TILE - 1) // _TILE
    left = tl.program_id(0) // PARTS * _TILE
    keys, columns = left + tl.arange(0, _TILE), tl.program_id(0) % PARTS * _TILE + tl.arange(0, _TILE)
    end = tl.load(ends + tl.program_id(1) // KEY_HEADS * length + tl.minimum(left + _TILE, length) - 1)
    first, end = tl.maximum(left, first_token), tl.minimum(end, first_token + tokens)
    if first < end:
        total = tl.zeros((_TILE, _TILE), tl.float32)
        for top in range(first * GROUP, end * GROUP, _STEP):
            rows = top + tl.arange(0, _STEP)
            factors = tl.load(scratch + _scratch_at(rows, keys, first_token, tokens, length, GROUP))
            total = tl.dot(
                tl.trans(factors), _columns_of(x, _places(rows, length, KEY_HEADS, GROUP), columns, D), total
            )
        targets = sums + _places(keys, length, KEY_HEADS, 1)[:, None] * D + columns[None, :]
        tl.atomic_add(targets, total, (keys < length)[:, None] & (columns < D)[None, :], sem="relaxed")
