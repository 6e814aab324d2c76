"""The producer: fills the ring with TMA, and with async copies where rows are gathered.

Its instructions issue slowly while the tensor cores run, so the loops that copy do as little else as they can.
"""

from moe_layer.kernels.gemm.descriptors import ragged_at
from moe_layer.kernels.gemm.hopper.gluon import (
    arrive_after_copies,
    copy_async,
    gl,
    jit,
    mbarrier,
    reinterpret,
    tma_load,
)
from moe_layer.kernels.gemm.hopper.queue import close, draw, post
from moe_layer.kernels.gemm.hopper.ring import SIDE, a_block, a_stage, by_rows, wait_until_empty
from moe_layer.kernels.gemm.schedule import locate, read_entry, tile_count

_ROW_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@jit
def load(a, b, tail_a, tail_b, extras, table, queue, ring, PLAN: gl.constexpr):
    TAIL: gl.constexpr = PLAN.tail
    tile, tiles = gl.program_id(0), tile_count(table, PLAN)
    step, number = 0, 0
    while tile < tiles:
        work = locate(read_entry(table, tile, PLAN), tile, PLAN)
        post(queue, number, work)
        if PLAN.kind == "weight_grad":
            step = _load_down_rows(a, b, extras.gather, work, ring, step, PLAN)
        else:
            step = _load_along_rows(a, b, extras.gather, extras.a_scales, work, ring, step, PLAN)
        if tail_a is not None:
            step = _load_along_rows(tail_a, tail_b, None, None, work, ring, step, TAIL)
        if PLAN.saved_subtiles > 0:
            step = _load_saved(extras.saved, work, ring, step, PLAN)
        tile = draw(table, tiles)
        number += 1
    close(queue, number)


@jit
def _load_along_rows(a, b, gather, scales, work, ring, step, PLAN: gl.constexpr):
    """Each step takes the next columns of the same rows."""
    COPIED: gl.constexpr = isinstance(a, gl.tensor)
    UNROLL: gl.constexpr = PLAN.unroll if COPIED else 1  # within it, the offsets are constants
    top = work.start + work.m * PLAN.block_m
    if COPIED:
        rows, columns = by_rows(PLAN.block_m, SIDE)
        index = _indices(gather, top, work.end, rows)
        sources = _rows_at(a + columns[None, :], index, PLAN.top_k, PLAN.a_width)
    if PLAN.fp8:
        row_index = _indices(gather, top, work.end, gl.arange(0, PLAN.block_m, _ROW_A_THREAD))
        scales += (gl.maximum(row_index, 0) // PLAN.top_k).to(gl.int64) * PLAN.steps

    for first in range(0, PLAN.a_width, UNROLL * SIDE):
        for i in gl.static_range(UNROLL):
            k = first + i * SIDE
            stage, full = _claim_stage(ring, step, COPIED, PLAN)
            _load_weights(b, work, k, full, ring.b.index(stage), PLAN)
            if COPIED:
                _copy(a_stage(ring, stage, PLAN), sources + first + i * SIDE, index, columns, k, PLAN.a_width, SIDE)
            else:
                for part in gl.static_range(PLAN.block_m // SIDE):
                    tma_load(a, ragged_at(top + part * SIDE, work.end, k), full, a_block(ring, stage, part, PLAN))
            if PLAN.fp8:
                copy_async(ring.scales.index(stage), scales + k // SIDE, row_index >= 0, cache_modifier=".ca")
            if COPIED or PLAN.fp8:
                arrive_after_copies(full, increment_count=False)
            step += 1
    return step


@jit
def _load_down_rows(a, b, gather, work, ring, step, PLAN: gl.constexpr):
    """Each step takes the same columns of the next rows."""
    COPIED: gl.constexpr = isinstance(a, gl.tensor)
    left = work.m * PLAN.block_m
    if COPIED:
        rows, columns = by_rows(SIDE, PLAN.block_m)
        first_row, upcoming = a + left + columns[None, :], _indices(gather, work.start, work.end, rows)

    for top in range(work.start, gl.maximum(work.end, work.start + 1), SIDE):  # an empty expert gets one of zeros
        if COPIED:
            index, upcoming = upcoming, _indices(gather, top + SIDE, work.end, rows)
            sources = _rows_at(first_row, index, PLAN.top_k, PLAN.a_width)
        stage, full = _claim_stage(ring, step, COPIED, PLAN)
        tma_load(b, ragged_at(top, work.end, work.n * PLAN.block_n), full, ring.b.index(stage))
        if COPIED:
            _copy(a_stage(ring, stage, PLAN), sources, index, columns, left, PLAN.a_width, PLAN.block_m)
            arrive_after_copies(full, increment_count=False)
        else:
            for part in gl.static_range(PLAN.block_m // SIDE):
                tma_load(a, ragged_at(top, work.end, left + part * SIDE), full, a_block(ring, stage, part, PLAN))
        step += 1
    return step


@jit
def _load_saved(saved, work, ring, step, PLAN: gl.constexpr):
    """The epilogue's subtiles, gate and up in turn. The first few arrive while the last operands are multiplied."""
    rows, columns = by_rows(PLAN.block_m, SIDE)
    index, left = _indices(None, work.start + work.m * PLAN.block_m, work.end, rows), work.n * PLAN.block_n
    sources = _rows_at(saved + left + columns[None, :], index, 1, PLAN.hidden_width)
    for subtile in gl.static_range(PLAN.block_n // SIDE):
        for half in gl.static_range(1 + PLAN.gated):
            stage = wait_until_empty(ring, step)
            block, offset = a_stage(ring, stage, PLAN), half * PLAN.width + subtile * SIDE
            _copy(block, sources + offset, index, columns, left + subtile * SIDE, PLAN.width, PLAN.block_n)
            mbarrier.arrive(ring.full.index(stage))  # in the place of TMA's byte count
            arrive_after_copies(ring.full.index(stage), increment_count=False)
            step += 1
    return step


@jit
def _claim_stage(ring, step, COPIED: gl.constexpr, PLAN: gl.constexpr):
    """The step's stage once it is free, and its barrier, told how many bytes TMA will bring."""
    stage = wait_until_empty(ring, step)
    full = ring.full.index(stage)
    mbarrier.expect(full, 2 * SIDE * (PLAN.block_n + (0 if COPIED else PLAN.block_m)))
    return stage, full


@jit
def _indices(gather, top, end, rows):
    live = rows < end - top
    return gl.where(live, top + rows, -1) if gather is None else gl.load(gather + top + rows, live, -1)


@jit
def _rows_at(first_row, index, K: gl.constexpr, STRIDE: gl.constexpr):
    """Pointers to rows index // K. Those of a negative index must be masked."""
    return first_row + (index.to(gl.uint32) // K).to(gl.int64)[:, None] * STRIDE


@jit
def _copy(block, sources, index, columns, left, WIDTH: gl.constexpr, SPAN: gl.constexpr):
    """Zeros for a negative index, and past the WIDTH of a matrix that is walked SPAN columns at a time."""
    mask = (index >= 0)[:, None]
    if WIDTH % SPAN != 0:
        mask &= (columns // 8 < (WIDTH - left) // 8)[None, :]  # in whole 16-byte copies
    copy_async(block, sources, mask, cache_modifier=".cg")


@jit
def _load_weights(b, work, k, full, buffer, PLAN: gl.constexpr):
    N: gl.constexpr = PLAN.block_n
    if PLAN.paired_columns and PLAN.b_transposed:
        LAYOUT: gl.constexpr = b.layout
        halves = reinterpret(buffer, b.dtype, [2, 1, SIDE, N // 2], LAYOUT)
        for half in gl.static_range(2):
            tma_load(b, [work.expert, k, half * PLAN.width + work.n * (N // 2)], full, halves.index(half))
    elif PLAN.paired_columns:
        tma_load(b, [work.expert, 0, work.n * (N // 2), k], full, buffer)
    elif PLAN.b_transposed:
        tma_load(b, [work.expert, k, work.n * N], full, buffer)
    else:
        tma_load(b, [work.expert, work.n * N, k], full, buffer)
