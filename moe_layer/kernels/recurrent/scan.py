"""The state's way through a sequence, chunk by chunk, and its gradient's way back.

A program holds a block of one head's state as [V, K]. Every product then has what the previous one gave as its left
operand, which stays in registers.

With a decay for each channel, `q`, `k_read` and `k_write` come with their decays applied, and `channel_decays` has each
chunk's. Otherwise both keys are the same tensor, and the decays are among the factors.
"""

import triton
import triton.language as tl

from moe_layer.kernels.recurrent.chunks import (
    CHUNK,
    FROM_START,
    STRENGTH,
    TO_END,
    cell_of,
    chunk_decay,
    factor_at,
    load_head,
    pairs_at,
    state_at,
    store_head,
    tokens_of,
)


@triton.jit
def _decays(factors, channel_decays, cell, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr):
    """From the chunk's start to each token, from each token to its end, and across all of it."""
    if channel_decays is None:
        from_start = tl.load(factor_at(factors, cell, FROM_START))[None, :]
        to_end = tl.load(factor_at(factors, cell, TO_END))[None, :]
        across = chunk_decay(factors, cell, BLOCK_V)[:, None]
    else:
        channels = tl.arange(0, BLOCK_K)
        from_start, to_end = 1.0, 1.0
        across = tl.load(channel_decays + cell * K + channels, mask=channels < K, other=0.0)[None, :]
    return from_start, to_end, across


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_scan(
    q,
    k_read,
    k_write,
    factors,
    channel_decays,
    scores,
    inverses,
    v,
    out,
    states,
    length,
    q_stride,
    k_stride,
    v_stride,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
):
    """Given `states`, it stores each chunk's incoming state there, and in `out` what each token writes."""
    first, head, sequence = tl.program_id(0) * BLOCK_V, tl.program_id(1), tl.program_id(2)
    dtype: tl.constexpr = v.dtype.element_ty
    state = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    for chunk in tl.range(tl.cdiv(length, CHUNK), disable_licm=True):
        start, exists = tokens_of(sequence, chunk, length)
        cell = cell_of(sequence, chunk, head, length, HEADS)
        from_start, to_end, across = _decays(factors, channel_decays, cell, K, BLOCK_K, BLOCK_V)
        strengths = tl.load(factor_at(factors, cell, STRENGTH))[None, :]
        keys = load_head(k_read, start, exists, k_stride, head // GROUP, 0, K, BLOCK_K)
        values = tl.trans(load_head(v, start, exists, v_stride, head, first, V, BLOCK_V))
        incoming = state.to(dtype)
        if inverses is None:
            written = values * strengths
        else:
            errors = (values - tl.dot(incoming, tl.trans(keys)) * from_start) * strengths
            written = tl.dot(errors.to(dtype), tl.trans(tl.load(pairs_at(inverses, cell))))
        if states is None:
            queries = load_head(q, start, exists, q_stride, head // GROUP, 0, K, BLOCK_K)
            result = tl.dot(incoming, tl.trans(queries)) * from_start
            result = tl.dot(written.to(dtype), tl.trans(tl.load(pairs_at(scores, cell))), result)
        else:
            places, mask = state_at(states, cell, first, 0, V, K, BLOCK_V, BLOCK_K)
            tl.store(places, incoming, mask=mask)
            result = written
        store_head(out, tl.trans(result.to(dtype)), start, exists, head, first, HEADS, V)
        if channel_decays is not None:
            keys = load_head(k_write, start, exists, k_stride, head, 0, K, BLOCK_K)
        state = tl.dot((written * to_end).to(dtype), keys, state * across)


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_scan_back(
    q,
    k_read,
    k_write,
    factors,
    channel_decays,
    scores,
    inverses,
    dout,
    dwrites,
    dstates,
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
    """Stores the gradients of each chunk's outgoing state, and of each token's write with all that follows from it."""
    first, head, sequence = tl.program_id(0) * BLOCK_V, tl.program_id(1), tl.program_id(2)
    dtype: tl.constexpr = dout.dtype.element_ty
    dstate = tl.zeros((BLOCK_V, BLOCK_K), tl.float32)
    chunks = tl.cdiv(length, CHUNK)
    for done in tl.range(chunks, disable_licm=True):
        start, exists = tokens_of(sequence, chunks - 1 - done, length)
        cell = cell_of(sequence, chunks - 1 - done, head, length, HEADS)
        from_start, to_end, across = _decays(factors, channel_decays, cell, K, BLOCK_K, BLOCK_V)
        keys = load_head(k_write, start, exists, k_stride, head // GROUP, 0, K, BLOCK_K)
        queries = load_head(q, start, exists, q_stride, head // GROUP, 0, K, BLOCK_K)
        douts = tl.trans(load_head(dout, start, exists, HEADS * V, head, first, V, BLOCK_V))
        outgoing = dstate.to(dtype)
        places, mask = state_at(dstates, cell, first, 0, V, K, BLOCK_V, BLOCK_K)
        tl.store(places, outgoing, mask=mask)

        dwritten = tl.dot(douts, tl.load(pairs_at(scores, cell)), tl.dot(outgoing, tl.trans(keys)) * to_end)
        dstate = tl.dot((douts.to(tl.float32) * from_start).to(dtype), queries, dstate * across)
        if inverses is not None:
            dwritten = tl.dot(dwritten.to(dtype), tl.load(pairs_at(inverses, cell)))
            strengths = tl.load(factor_at(factors, cell, STRENGTH))[None, :]
            if channel_decays is not None:
                keys = load_head(k_read, start, exists, k_stride, head, 0, K, BLOCK_K)
            dstate = tl.dot((dwritten * -(strengths * from_start)).to(dtype), keys, dstate)
        store_head(dwrites, tl.trans(dwritten.to(dtype)), start, exists, head, first, HEADS, V)
