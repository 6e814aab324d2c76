"""The loader: fills the ring with TMA, and with async copies where rows are gathered."""

from moe_layer.kernels.descriptors import ragged_at
from moe_layer.kernels.hopper.gluon import arrive_after_copies, copy_async, gl, jit, mbarrier, reinterpret, tma_load
from moe_layer.kernels.hopper.ring import SIDE, a_block, wait_until_empty
from moe_layer.kernels.schedule import locate, read_entry, tile_count

_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_COPY_ROWS = gl.constexpr(gl.SliceLayout(1, _COPY_LAYOUT))
_ROW_A_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@jit
def load(a, b, tail_a, tail_b, extras, table, ring, PLAN: gl.constexpr):
    TAIL: gl.constexpr = PLAN.tail
    step = 0
    for tile in range(gl.program_id(0), tile_count(table, PLAN), gl.num_programs(0)):
        work = locate(read_entry(table, tile, PLAN), tile, PLAN)
        step = _load_tile(a, b, extras.gather, extras.a_scales, work, ring, step, PLAN)
        if tail_a is not None:
            step = _load_tile(tail_a, tail_b, None, None, work, ring, step, TAIL)
        if PLAN.kind == "activation_grad":
            step = _load_saved(extras.saved, work, ring, step, PLAN)


@jit
def _load_tile(a, b, gather, scales, work, ring, step, PLAN: gl.constexpr):
    PARTS: gl.constexpr = PLAN.block_m // SIDE
    COPIED: gl.constexpr = isinstance(a, gl.tensor)
    SPAN: gl.constexpr = PLAN.block_m if PLAN.kind == "weight_grad" else SIDE
    top = work.start + work.m * PLAN.block_m
    if COPIED and PLAN.kind == "weight_grad":
        upcoming = _indices(gather, work.start, work.end)
    elif COPIED:
        indices = ()
        for part in gl.static_range(PARTS):
            indices += (_indices(gather, top + part * SIDE, work.end),)  # type: ignore[assignment]
    if PLAN.fp8:
        row_index = _indices(gather, top, work.end, PLAN.block_m, _ROW_A_THREAD)
        scales += (gl.maximum(row_index, 0) // PLAN.top_k).to(gl.int64) * (PLAN.a_width // SIDE)

    for k in range(0, work.end - work.start if PLAN.kind == "weight_grad" else PLAN.a_width, SIDE):
        if COPIED and PLAN.kind == "weight_grad":
            index, upcoming = upcoming, _indices(gather, work.start + k + SIDE, work.end)
        stage = wait_until_empty(ring, step, PLAN)
        full = ring.full.index(stage)
        mbarrier.expect(full, 2 * SIDE * (PLAN.block_n + (0 if COPIED else PLAN.block_m)))
        _load_b(b, work, k, full, ring.b.index(stage), PLAN)
        for part in gl.static_range(PARTS):
            block = a_block(ring, stage, part, PLAN)
            if PLAN.kind == "weight_grad":
                row, column = work.start + k, work.m * PLAN.block_m + part * SIDE
            else:
                row, column = top + part * SIDE, k
            if COPIED:
                chosen = index if PLAN.kind == "weight_grad" else indices[part]
                _copy_rows(a, chosen, column, block, PLAN.top_k, PLAN.a_width, PLAN.a_width, SPAN)
            else:
                tma_load(a, ragged_at(row, work.end, column), full, block)
        if PLAN.fp8:
            copy_async(ring.scales.index(stage), scales + k // SIDE, row_index >= 0, cache_modifier=".ca")
        if COPIED or PLAN.fp8:
            arrive_after_copies(full, increment_count=False)
        step += 1
    return step


@jit
def _load_saved(saved, work, ring, first_step, PLAN: gl.constexpr):
    """The epilogue's strips, gate and up in turn. The first few arrive while the last operands are multiplied."""
    top = work.start + work.m * PLAN.block_m
    for i in range(PLAN.saved_strips):
        stage = wait_until_empty(ring, first_step + i, PLAN)
        half = saved + i % (1 + PLAN.gated) * PLAN.width
        column = work.n * PLAN.block_n + i // (1 + PLAN.gated) * SIDE
        for part in gl.static_range(PLAN.block_m // SIDE):
            rows, block = _indices(None, top + part * SIDE, work.end), a_block(ring, stage, part, PLAN)
            _copy_rows(half, rows, column, block, 1, PLAN.hidden_width, PLAN.width, PLAN.block_n)
        mbarrier.arrive(ring.full.index(stage))  # in the place of TMA's byte count
        arrive_after_copies(ring.full.index(stage), increment_count=False)
    return first_step + PLAN.saved_strips


@jit
def _indices(gather, top, end, COUNT: gl.constexpr = SIDE, LAYOUT: gl.constexpr = _COPY_ROWS):
    rows = top + gl.arange(0, COUNT, LAYOUT)
    return gl.where(rows < end, rows, -1) if gather is None else gl.load(gather + rows, rows < end, -1)


@jit
def _copy_rows(
    matrix, index, column, block, K: gl.constexpr, STRIDE: gl.constexpr, WIDTH: gl.constexpr, SPAN: gl.constexpr
):
    """Rows index // K, from a matrix that is walked SPAN columns at a time. Masked elements become zeros."""
    columns = gl.arange(0, SIDE, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
    source = gl.maximum(index, 0).to(gl.uint32) // K
    mask = (index >= 0)[:, None]
    if WIDTH % SPAN != 0:
        mask &= columns // 8 < (WIDTH - column) // 8  # in whole 16-byte copies
    copy_async(block, matrix + source.to(gl.int64)[:, None] * STRIDE + columns + column, mask, cache_modifier=".cg")


@jit
def _load_b(b, work, k, full, buffer, PLAN: gl.constexpr):
    N: gl.constexpr = PLAN.block_n
    if PLAN.kind == "weight_grad":
        tma_load(b, ragged_at(work.start + k, work.end, work.n * N), full, buffer)
    elif PLAN.paired_columns and PLAN.b_transposed:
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
