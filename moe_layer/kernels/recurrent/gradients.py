"""The inputs' gradients, for all chunks at once, from the states and their gradients that the scans left.

A program serves `SHARED` value heads that have the same queries and keys, and sums those heads' gradients for them.
The gradients of the decay and of the strength come in parts, [parts, tokens, heads], which the caller adds up.
"""

import triton
import triton.language as tl

from moe_layer.kernels.recurrent.chunks import (
    CHUNK,
    FROM_START,
    LOG2_DECAY,
    STRENGTH,
    TO_END,
    cell_of,
    chunk_decay,
    factor_at,
    is_earlier,
    load_head,
    load_positions,
    pairs_at,
    scalars_at,
    sees,
    state_at,
    store_head,
    tokens_of,
)


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_pair_gradients(
    q,
    k,
    v,
    position_ids,
    factors,
    written,
    dout,
    dwrites,
    dv,
    dscores,
    doverlaps,
    dlog_decay,
    dstrength,
    length,
    q_stride,
    k_stride,
    v_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Through the pairs of tokens within a chunk: `dscores` is the gradient of q·kᵀ, and `doverlaps` that of k·kᵀ.

    Without `dlog_decay` each channel has its own decay. Both then lack the decays, and `doverlaps` the strength.
    """
    team, chunk, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    dtype: tl.constexpr = v.dtype.element_ty
    start, exists = tokens_of(sequence, chunk, length)
    positions = load_positions(position_ids, start, exists)
    if dlog_decay is not None:
        keys = load_head(k, start, exists, k_stride, team * SHARED // GROUP, 0, K, BLOCK_K)
        queries = load_head(q, start, exists, q_stride, team * SHARED // GROUP, 0, K, BLOCK_K)
        scores = tl.dot(queries, tl.trans(keys)).to(dtype)
        if doverlaps is not None:
            overlaps = tl.dot(keys, tl.trans(keys)).to(dtype)
    all_dscores = tl.zeros((CHUNK, CHUNK), tl.float32)
    all_doverlaps = tl.zeros((CHUNK, CHUNK), tl.float32)
    for member in tl.range(SHARED, disable_licm=True):  # what would be hoisted does not fit the registers
        head = team * SHARED + member
        cell = cell_of(sequence, chunk, head, length, HEADS)
        strengths = tl.load(factor_at(factors, cell, STRENGTH))
        dscore = tl.zeros((CHUNK, CHUNK), tl.float32)
        doverlap = tl.zeros((CHUNK, CHUNK), tl.float32)
        dstrengths = tl.zeros((CHUNK,), tl.float32)
        for first in tl.static_range(0, V, BLOCK_V):
            writes = tl.trans(load_head(written, start, exists, HEADS * V, head, first, V, BLOCK_V))
            dwrite = load_head(dwrites, start, exists, HEADS * V, head, first, V, BLOCK_V)
            values = load_head(v, start, exists, v_stride, head, first, V, BLOCK_V)
            dscore = tl.dot(load_head(dout, start, exists, HEADS * V, head, first, V, BLOCK_V), writes, dscore)
            if doverlaps is not None:
                doverlap = tl.dot(dwrite, writes, doverlap)
            dstrengths += tl.sum(dwrite.to(tl.float32) * values, 1)
            store_head(dv, dwrite * strengths[:, None], start, exists, head, first, HEADS, V)

        if dlog_decay is None:
            all_dscores += tl.where(sees(positions), dscore, 0.0)
            all_doverlaps -= tl.where(sees(positions) & is_earlier(), doverlap, 0.0)
        else:
            summed = tl.load(factor_at(factors, cell, LOG2_DECAY))
            decays = tl.exp2(tl.where(sees(positions), summed[:, None] - summed[None, :], float("-inf")))
            dscore *= decays
            all_dscores += dscore
            dlog_pair = tl.where(is_earlier(), dscore * scores, 0.0)
            if doverlaps is not None:
                doverlap = tl.where(is_earlier(), -doverlap * decays, 0.0)
                dstrengths += tl.sum(doverlap * overlaps, 1)
                doverlap *= strengths[:, None]
                all_doverlaps += doverlap
                dlog_pair += doverlap * overlaps
            dsummed = tl.sum(dlog_pair, 1) - tl.sum(dlog_pair, 0)
            dsteps = tl.sum(tl.where(sees(positions), dsummed[:, None], 0.0), 0)
            tl.store(scalars_at(dlog_decay, start, head, HEADS), tl.where(positions > 0, dsteps, 0.0), mask=exists)
        tl.store(scalars_at(dstrength, start, head, HEADS), dstrengths, mask=exists)

    team_cell = cell_of(sequence, chunk, team, length, HEADS // SHARED)
    tl.store(pairs_at(dscores, team_cell), all_dscores.to(dtype))
    if doverlaps is not None:
        tl.store(pairs_at(doverlaps, team_cell), all_doverlaps.to(dtype))


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_key_gradients(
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
    length,
    q_stride,
    k_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SHARED: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """For one block of channels: through the states, added to what the pairs gave."""
    BLOCKS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    team, block = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS
    chunk, sequence, first_k = tl.program_id(1), tl.program_id(2), block * BLOCK_K
    start, exists = tokens_of(sequence, chunk, length)
    start_in_part = (1 + block) * tl.num_programs(2).to(tl.int64) * length + start
    positions = load_positions(position_ids, start, exists)
    keys = load_head(k, start, exists, k_stride, team * SHARED // GROUP, first_k, K, BLOCK_K)
    queries = load_head(q, start, exists, q_stride, team * SHARED // GROUP, first_k, K, BLOCK_K)

    team_cell = cell_of(sequence, chunk, team, length, HEADS // SHARED)
    dscore = tl.load(pairs_at(dscores, team_cell))
    dqueries, dkeys = tl.dot(dscore, keys), tl.dot(tl.trans(dscore), queries)
    if doverlaps is not None:
        doverlap = tl.load(pairs_at(doverlaps, team_cell))
        dkeys = tl.dot(doverlap, keys, tl.dot(tl.trans(doverlap), keys, dkeys))

    for member in tl.range(SHARED, disable_licm=True):  # what would be hoisted does not fit the registers
        head = team * SHARED + member
        cell = cell_of(sequence, chunk, head, length, HEADS)
        from_start = tl.load(factor_at(factors, cell, FROM_START))[:, None]
        places, mask = state_at(states, cell, 0, first_k, V, K, BLOCK_V, BLOCK_K)
        state = tl.load(places, mask=mask, other=0.0)
        dquery = tl.dot(load_head(dout, start, exists, HEADS * V, head, 0, V, BLOCK_V), state) * from_start
        dqueries += dquery
        dlog_from_start = tl.sum(dquery * queries, 1)
        if doverlaps is not None:
            strengths = tl.load(factor_at(factors, cell, STRENGTH))
            dread = tl.dot(load_head(dwrites, start, exists, HEADS * V, head, 0, V, BLOCK_V), state) * -from_start
            dkeys += dread * strengths[:, None]
            dstrengths = tl.sum(dread * keys, 1)
            dlog_from_start += dstrengths * strengths
            tl.store(scalars_at(dstrength, start_in_part, head, HEADS), dstrengths, mask=exists)

        places, mask = state_at(dstates, cell, 0, first_k, V, K, BLOCK_V, BLOCK_K)
        dstate = tl.load(places, mask=mask, other=0.0)
        dkey = tl.dot(load_head(written, start, exists, HEADS * V, head, 0, V, BLOCK_V), dstate)
        dkey *= tl.load(factor_at(factors, cell, TO_END))[:, None]
        dkeys += dkey
        dlog_to_end = tl.sum(dkey * keys, 1)

        # A token's decay is part of `from_start` from that token on, and of `to_end` before it.
        index = tl.arange(0, CHUNK)
        dsteps = tl.sum(tl.where(index[:, None] >= index[None, :], dlog_from_start[:, None], dlog_to_end[:, None]), 0)
        dsteps += tl.sum(state.to(tl.float32) * dstate) * chunk_decay(factors, cell, CHUNK)
        tl.store(scalars_at(dlog_decay, start_in_part, head, HEADS), tl.where(positions > 0, dsteps, 0.0), mask=exists)

    store_head(dq, dqueries, start, exists, team, first_k, HEADS // SHARED, K)
    store_head(dk, dkeys, start, exists, team, first_k, HEADS // SHARED, K)
