"""What all consumers do with their 64 rows: score them against a block, mask, sum a block, and store the result."""

from moe_layer.kernels.gemm.epilogue import cut_columns
from moe_layer.kernels.gemm.hopper.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
)
from moe_layer.kernels.gemm.hopper.ring import SIDE, as_matrix

LOG2_E = gl.constexpr(1.4426950408889634)


@jit
def zeros(COLUMNS: gl.constexpr):
    """In the layout of the tensor cores' results."""
    return gl.zeros((SIDE, COLUMNS), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))


@jit
def row_numbers(PLAN: gl.constexpr):
    """Laid out as the rows of the scores are."""
    return gl.arange(0, SIDE, gl.SliceLayout(1, zeros(PLAN.block).type.layout))


@jit
def start_scores(own, block, PLAN: gl.constexpr):
    """Starts own @ block.T.

    `own` must stay in shared memory, though registers would be a little quicker: ptxas 12.8 can overwrite an operand in
    registers that a later round of the loop still needs.
    """
    WIDTH: gl.constexpr = own.shape[-1]
    other = as_matrix(block, PLAN.block, WIDTH).permute((1, 0))
    return warpgroup_mma(as_matrix(own, SIDE, WIDTH), other, zeros(PLAN.block), use_acc=False, is_async=True)


@jit
def as_weights(values, total, DTYPE: gl.constexpr):
    """Rounded, as the first operand of a product that adds to `total`. No value changes threads."""
    return gl.convert_layout(values.to(DTYPE), gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)


@jit
def start_sum(weights, block, total, PLAN: gl.constexpr):
    """Starts total + weights @ block."""
    return warpgroup_mma(weights, as_matrix(block, PLAN.block, total.shape[1]), total, is_async=True)


@jit
def scale_rows(total, factors):
    return total * gl.convert_layout(factors, gl.SliceLayout(1, total.type.layout), assert_trivial=True)[:, None]


@jit
def capped(scores, scale, PLAN: gl.constexpr):
    """Two factors of the logits to base 2. The second is a scalar, so that it can join a later subtraction."""
    if PLAN.softcap is None:
        return scores, scale * LOG2_E
    else:  # The hardware's own tanh has 11 bits, which the cap would magnify.
        return 1 - 2 / (gl.exp2(scores * (scale * (2 * LOG2_E / PLAN.softcap))) + 1), PLAN.softcap * LOG2_E


@jit
def masked(scores, left, lows, highs, highest_low, lowest_high):
    """Each row keeps the columns from its low to before its high. The block begins at column `left`."""
    columns = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    if left < highest_low:
        scores = gl.where(columns >= (lows - left)[:, None], scores, -float("inf"))
    if left + scores.shape[1] > lowest_high:
        scores = gl.where(columns < (highs - left)[:, None], scores, -float("inf"))
    return scores


@jit
def store_result(result, values, row, token, head, staging):
    """Through blocks of shared memory that are used in turn. TMA clips at the ends of the row and of the head."""
    subtiles = cut_columns(values.to(result.dtype), SIDE)
    COUNT: gl.constexpr = min(staging.shape[0], len(subtiles))
    for first in gl.static_range(0, len(subtiles), COUNT):
        tma_store_wait(0)
        barrier()
        for i in gl.static_range(COUNT):
            as_matrix(staging.index(i), SIDE, SIDE).store(subtiles[first + i])
        fence_async_shared()
        barrier()
        for i in gl.static_range(COUNT):
            tma_store(result, [row, token, head, (first + i) * SIDE], staging.index(i))
