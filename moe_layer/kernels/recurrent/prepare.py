"""What each chunk can compute without its state: the decays, the scores of its pairs, and the delta rule's solve."""

import triton
import triton.language as tl

from moe_layer.kernels.recurrent.chunks import (
    ACROSS,
    FROM_START,
    LEVELS,
    LOG2_DECAY,
    LOG2_E,
    STRENGTH,
    TO_END,
    cell_of,
    factor_at,
    is_earlier,
    last_of,
    load_head,
    load_positions,
    pairs_at,
    reaches_ends,
    scalars_at,
    sees,
    straddles,
    tokens_of,
)


@triton.jit
def invert(lower, dtype: tl.constexpr):
    """(I + lower)⁻¹ for a strictly lower triangle, by doubling the size of the inverted blocks on the diagonal.

    Keys have unit length, so the entries are small, and float16 holds three more bits of them than bfloat16.
    """
    operand: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    index = tl.arange(0, lower.shape[0])
    inverse = tl.where(index[:, None] == index[None, :], 1.0, tl.where(straddles(0), -lower, 0.0)).to(operand)
    negated = (-lower).to(operand)
    for level in tl.static_range(1, LEVELS):
        product = tl.dot(negated, inverse).to(operand)
        corner = tl.dot(inverse, tl.where(straddles(level), product, tl.zeros_like(product)))
        inverse = tl.where(straddles(level), corner.to(operand), inverse)
    return inverse.to(dtype)


@triton.jit(do_not_specialize=["length"])
def moe_recurrent_prepare(
    q,
    k,
    log_decay,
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
    start, exists = tokens_of(sequence, chunk, length)
    cell = cell_of(sequence, chunk, head, length, HEADS)
    positions = load_positions(position_ids, start, exists)
    strengths = tl.load(scalars_at(strength, start, head, HEADS), mask=exists, other=0.0)
    steps = tl.load(scalars_at(log_decay, start, head, HEADS), mask=positions > 0, other=0.0) * LOG2_E
    keys = load_head(k, start, exists, k_stride, head // GROUP, 0, K, BLOCK_K)
    queries = load_head(q, start, exists, q_stride, head // GROUP, 0, K, BLOCK_K)

    visible = sees(positions)
    summed = tl.sum(tl.where(visible, steps[None, :], 0.0), 1)
    continues, lasts = reaches_ends(positions)
    tl.store(factor_at(factors, cell, LOG2_DECAY), summed)
    from_start = tl.where(continues, tl.exp2(summed), 0.0)
    tl.store(factor_at(factors, cell, FROM_START), from_start)
    tl.store(factor_at(factors, cell, ACROSS), last_of(from_start))
    tl.store(factor_at(factors, cell, TO_END), tl.exp2(tl.where(lasts, last_of(summed) - summed, float("-inf"))))
    tl.store(factor_at(factors, cell, STRENGTH), strengths)

    decays = tl.exp2(tl.where(visible, summed[:, None] - summed[None, :], float("-inf")))
    tl.store(pairs_at(scores, cell), (tl.dot(queries, tl.trans(keys)) * decays).to(keys.dtype))
    if inverses is not None:
        overlaps = tl.dot(keys, tl.trans(keys)) * decays * strengths[:, None]
        tl.store(pairs_at(inverses, cell), invert(tl.where(is_earlier(), overlaps, 0.0), keys.dtype))
