"""The loader: fills the ring with TMA, and with async copies where rows are gathered."""

from moe_layer.kernels.hopper.gluon import arrive_after_copies, copy_async, gl, jit, mbarrier, reinterpret, tma_load
from moe_layer.kernels.hopper.ring import SIDE, a_block, ragged_at, steps_of
from moe_layer.kernels.schedule import locate, read_entry, tile_count

_COPY_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


@jit
def load(a, b, gather, table, ring, PLAN: gl.constexpr):
    PARTS: gl.constexpr = PLAN.block_m // SIDE
    BYTES: gl.constexpr = 2 * SIDE * (PLAN.block_n + (PLAN.block_m if gather is None else 0))
    step = 0
    for tile in range(gl.program_id(0), tile_count(table, PLAN), gl.num_programs(0)):
        work = locate(read_entry(table, tile, PLAN), tile, PLAN)
        top = work.start + work.m * PLAN.block_m
        if gather is not None:
            if PLAN.kind == "weight_grad":
                upcoming = _indices(gather, work.start, work.end)
            else:
                indices = ()
                for part in gl.static_range(PARTS):
                    indices += (_indices(gather, top + part * SIDE, work.end),)

        for k in range(0, steps_of(work, PLAN) * SIDE, SIDE):
            if gather is not None and PLAN.kind == "weight_grad":
                index, upcoming = upcoming, _indices(gather, work.start + k + SIDE, work.end)
            stage = step % PLAN.stages
            full = ring.full.index(stage)
            mbarrier.wait(ring.empty.index(stage), (step // PLAN.stages & 1) ^ 1)
            mbarrier.expect(full, BYTES)
            _load_b(b, work, k, full, ring.b.index(stage), PLAN)
            for part in gl.static_range(PARTS):
                block = a_block(ring, stage, part, PLAN)
                if PLAN.kind == "weight_grad":
                    row, column = work.start + k, work.m * PLAN.block_m + part * SIDE
                else:
                    row, column = top + part * SIDE, k
                if gather is None:
                    tma_load(a, ragged_at(row, work.end, column), full, block)
                else:
                    _copy_rows(a, index if PLAN.kind == "weight_grad" else indices[part], column, block, PLAN)
            if gather is not None:
                arrive_after_copies(full, increment_count=False)
            step += 1


@jit
def _indices(gather, top, end):
    rows = top + gl.arange(0, SIDE, gl.SliceLayout(1, _COPY_LAYOUT))
    return gl.load(gather + rows, rows < end, -1)


@jit
def _copy_rows(a, index, column, block, PLAN: gl.constexpr):
    """Masked elements become zeros, which also draw less power when multiplied."""
    columns = gl.arange(0, SIDE, gl.SliceLayout(0, _COPY_LAYOUT))[None, :]
    source = gl.maximum(index, 0).to(gl.uint32) // PLAN.top_k
    mask = (index >= 0)[:, None]
    if PLAN.a_width % (PLAN.block_m if PLAN.kind == "weight_grad" else SIDE) != 0:
        mask &= columns // 8 < (PLAN.a_width - column) // 8  # in whole 16-byte copies
    copy_async(block, a + source.to(gl.int64)[:, None] * PLAN.a_width + columns + column, mask, cache_modifier=".cg")


@jit
def _load_b(b, work, k, full, buffer, PLAN: gl.constexpr):
    N: gl.constexpr = PLAN.block_n
    if PLAN.kind == "weight_grad":
        tma_load(b, ragged_at(work.start + k, work.end, work.n * N), full, buffer)
    elif PLAN.paired_columns and PLAN.b_transposed:
        halves = reinterpret(buffer, b, [2, 1, SIDE, N // 2])
        for half in gl.static_range(2):
            tma_load(b, [work.expert, k, half * PLAN.width + work.n * (N // 2)], full, halves.index(half))
    elif PLAN.paired_columns:
        tma_load(b, [work.expert, 0, work.n * (N // 2), k], full, buffer)
    elif PLAN.b_transposed:
        tma_load(b, [work.expert, k, work.n * N], full, buffer)
    else:
        tma_load(b, [work.expert, work.n * N, k], full, buffer)
