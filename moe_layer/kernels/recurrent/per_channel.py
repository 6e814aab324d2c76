"""The steps that differ when each channel of the keys has its own decay, as in Kimi Delta Attention.

A pair's decay then lies inside the sum over channels. Split at the chunk's start, one of its two halves could overflow.
So each pair is split at a token between the two: the middle of the smallest aligned block that holds both. All pairs
whose blocks have one size are one product, and no factor exceeds 1.
"""

import triton
import triton.language as tl

from moe_layer.kernels.recurrent.chunks import (
    CHUNK,
    LEVELS,
    LOG2_E,
    STRENGTH,
    cell_of,
    factor_at,
    is_earlier,
    load_head,
    load_positions,
    pairs_at,
    reaches_ends,
    scalars_at,
    sees,
    state_at,
    store_head,
    straddles,
    tokens_of,
)
from moe_layer.kernels.recurrent.prepare import invert

_TF32_BITS = tl.constexpr(-1 << 13)


@triton.jit
def _summed_at(log2_decays, cell, rows, first, K: tl.constexpr, BLOCK_K: tl.constexpr):
    channels = first + tl.arange(0, BLOCK_K)
    return log2_decays + (cell * CHUNK + rows[:, None]) * K + channels[None, :], (channels < K)[None, :]


@triton.jit
def _load_summed(log2_decays, cell, rows, first, K: tl.constexpr, BLOCK_K: tl.constexpr):
    places, mask = _summed_at(log2_decays, cell, rows, first, K, BLOCK_K)
    return tl.load(places, mask=mask, other=0.0)


@triton.jit
def _sums_of(is_term, values):
    """is_term @ values, as two products on the tensor cores, each of which takes 11 bits of fp32."""
    leading = (values.to(tl.int32, bitcast=True) & _TF32_BITS).to(tl.float32, bitcast=True)
    ones = is_term.to(tl.float32)
    return tl.dot(ones, leading, tl.dot(ones, values - leading))


@triton.jit
def _decays_to_middle(log2_decays, summed, cell, level, first, K: tl.constexpr):
    middles = (tl.arange(0, CHUNK) >> level | 1) << level
    return tl.exp2(-tl.abs(summed - _load_summed(log2_decays, cell, middles, first, K, summed.shape[1])))


@triton.jit
def _decays_to_ends(summed, positions):
    """From the chunk's start to each token, from each token to its end, and across all of it."""
    continues, lasts = reaches_ends(positions)
    is_last = (tl.arange(0, CHUNK) == CHUNK - 1)[:, None]
    from_start = tl.where(continues[:, None], tl.exp2(summed), 0.0)
    at_end = tl.sum(tl.where(is_last, summed, 0.0), 0)
    to_end = tl.exp2(tl.where(lasts[:, None], at_end[None, :] - summed, float("-inf")))
    return from_start, to_end, tl.sum(tl.where(is_last, from_start, 0.0), 0)


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_channel_decays(
    q,
    k,
    log_decay,
    position_ids,
    log2_decays,
    channel_decays,
    decayed_q,
    k_read,
    k_write,
    length,
    q_stride,
    k_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    head, first = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK_K
    start, exists = tokens_of(tl.program_id(2), tl.program_id(1), length)
    cell = cell_of(tl.program_id(2), tl.program_id(1), head, length, HEADS)
    positions = load_positions(position_ids, start, exists)
    steps = load_head(log_decay, start, positions > 0, HEADS * K, head, first, K, BLOCK_K) * LOG2_E
    summed = _sums_of(sees(positions), steps)
    places, mask = _summed_at(log2_decays, cell, tl.arange(0, CHUNK), first, K, BLOCK_K)
    tl.store(places, summed, mask=mask)

    from_start, to_end, across = _decays_to_ends(summed, positions)
    channels = first + tl.arange(0, BLOCK_K)
    tl.store(channel_decays + cell * K + channels, across, mask=channels < K)
    keys = load_head(k, start, exists, k_stride, head // GROUP, first, K, BLOCK_K)
    queries = load_head(q, start, exists, q_stride, head // GROUP, first, K, BLOCK_K)
    store_head(decayed_q, queries * from_start, start, exists, head, first, HEADS, K)
    store_head(k_read, keys * from_start, start, exists, head, first, HEADS, K)
    store_head(k_write, keys * to_end, start, exists, head, first, HEADS, K)


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_channel_prepare(
    q,
    k,
    log2_decays,
    strength,
    position_ids,
    factors,
    scores,
    inverses,
    length,
    q_stride,
    k_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    head, chunk, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    dtype: tl.constexpr = k.dtype.element_ty
    start, exists = tokens_of(sequence, chunk, length)
    cell = cell_of(sequence, chunk, head, length, HEADS)
    index = tl.arange(0, CHUNK)
    score = tl.zeros((CHUNK, CHUNK), tl.float32)
    overlap = tl.zeros((CHUNK, CHUNK), tl.float32)
    for first in range(0, K, BLOCK_K):
        keys = load_head(k, start, exists, k_stride, head // GROUP, first, K, BLOCK_K)
        queries = load_head(q, start, exists, q_stride, head // GROUP, first, K, BLOCK_K)
        summed = _load_summed(log2_decays, cell, index, first, K, BLOCK_K)
        score += tl.where(index[:, None] == index[None, :], tl.dot(queries, tl.trans(keys)), 0.0)
        for level in range(LEVELS):
            decays = _decays_to_middle(log2_decays, summed, cell, level, first, K)
            decayed_keys = (keys * decays).to(dtype)
            score += tl.where(straddles(level), tl.dot((queries * decays).to(dtype), tl.trans(decayed_keys)), 0.0)
            overlap += tl.where(straddles(level), tl.dot(decayed_keys, tl.trans(decayed_keys)), 0.0)

    visible = sees(load_positions(position_ids, start, exists))
    strengths = tl.load(scalars_at(strength, start, head, HEADS), mask=exists, other=0.0)
    tl.store(factor_at(factors, cell, STRENGTH), strengths)
    tl.store(pairs_at(scores, cell), tl.where(visible, score, 0.0).to(dtype))
    tl.store(pairs_at(inverses, cell), invert(tl.where(visible, overlap * strengths[:, None], 0.0), dtype))


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_channel_gradients(
    q,
    k,
    position_ids,
    factors,
    written,
    states,
    dout,
    dwrites,
    dstates,
    dscores,
    doverlaps,
    dq,
    dk,
    dlog_decay,
    dstrength,
    log2_decays,
    length,
    q_stride,
    k_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    head, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    chunk, sequence, first = tl.program_id(1), tl.program_id(2), block * BLOCK_K
    dtype: tl.constexpr = k.dtype.element_ty
    start, exists = tokens_of(sequence, chunk, length)
    cell = cell_of(sequence, chunk, head, length, HEADS)
    index = tl.arange(0, CHUNK)
    positions = load_positions(position_ids, start, exists)
    strengths = tl.load(factor_at(factors, cell, STRENGTH))[:, None]
    keys = load_head(k, start, exists, k_stride, head // GROUP, first, K, BLOCK_K)
    queries = load_head(q, start, exists, q_stride, head // GROUP, first, K, BLOCK_K)
    summed = _load_summed(log2_decays, cell, index, first, K, BLOCK_K)

    from_start, to_end, across = _decays_to_ends(summed, positions)
    places, mask = state_at(states, cell, 0, first, V, K, BLOCK_V, BLOCK_K)
    state = tl.load(places, mask=mask, other=0.0)
    places, mask = state_at(dstates, cell, 0, first, V, K, BLOCK_V, BLOCK_K)
    dstate = tl.load(places, mask=mask, other=0.0)
    dqueries = tl.dot(load_head(dout, start, exists, HEADS * V, head, 0, V, BLOCK_V), state) * from_start
    dreads = tl.dot(load_head(dwrites, start, exists, HEADS * V, head, 0, V, BLOCK_V), state) * -from_start
    dkeys = tl.dot(load_head(written, start, exists, HEADS * V, head, 0, V, BLOCK_V), dstate) * to_end
    dat_end = tl.sum(dkeys * keys, 0) + tl.sum(state.to(tl.float32) * dstate, 0) * across
    dsummed = dqueries * queries + (dreads * strengths - dkeys) * keys
    dsummed += tl.where((index == CHUNK - 1)[:, None], dat_end[None, :], 0.0)

    dscore, doverlap = tl.load(pairs_at(dscores, cell)), tl.load(pairs_at(doverlaps, cell))
    with_itself = tl.sum(tl.where(is_earlier(), 0.0, dscore.to(tl.float32)), 1)[:, None]
    dqueries += with_itself * keys
    dkeys += with_itself * queries
    for level in tl.range(LEVELS, disable_licm=True):  # what would be hoisted does not fit the registers
        decays = _decays_to_middle(log2_decays, summed, cell, level, first, K)
        decayed_keys, decayed_queries = (keys * decays).to(dtype), (queries * decays).to(dtype)
        decayed_reads = (keys * decays * strengths).to(dtype)
        level_dscore = tl.where(straddles(level), dscore, tl.zeros_like(dscore))
        level_doverlap = tl.where(straddles(level), doverlap, tl.zeros_like(doverlap))
        dquery, dread = tl.dot(level_dscore, decayed_keys), tl.dot(level_doverlap, decayed_keys)
        dkey = tl.dot(tl.trans(level_dscore), decayed_queries, tl.dot(tl.trans(level_doverlap), decayed_reads))
        dqueries += dquery * decays
        dreads += dread * decays
        dkeys += dkey * decays
        # From the rounded operands, so that a pair's two terms cancel outside the pair.
        dsummed += dquery * decayed_queries + dread * decayed_reads - dkey * decayed_keys

    dsteps = _sums_of(tl.trans(sees(positions)), dsummed)
    store_head(dlog_decay, tl.where(positions[:, None] > 0, dsteps, 0.0), start, exists, head, first, HEADS, K)
    store_head(dq, dqueries, start, exists, head, first, HEADS, K)
    store_head(dk, dkeys + dreads * strengths, start, exists, head, first, HEADS, K)
    start_in_part = (1 + block) * tl.num_programs(2).to(tl.int64) * length + start
    tl.store(scalars_at(dstrength, start_in_part, head, HEADS), tl.sum(dreads * keys, 1), mask=exists)
