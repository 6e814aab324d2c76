"""The two consumers, four warps each, from tile to tile.

Cooperative: they share every tile, top half and bottom half. Ping-pong: they take whole tiles in turn, so that one
multiplies while the other stores. Either way, 64 rows that lie past an expert's end are not multiplied.
"""

from moe_layer.kernels.gemm.epilogue import Patch, cut_columns, finish, row_scales, to_subtiles
from moe_layer.kernels.gemm.hopper.gluon import gl, jit, mbarrier, tma_store_wait
from moe_layer.kernels.gemm.hopper.main_loop import main_loop, scaled_loop, zero_accumulator
from moe_layer.kernels.gemm.hopper.queue import take
from moe_layer.kernels.gemm.hopper.ring import SIDE, release, wait_until_full
from moe_layer.kernels.gemm.hopper.subtiles import Saved, Staging, hold, send, step_of_saved, store, take_saved
from moe_layer.kernels.gemm.schedule import Work


@jit
def consume(results, extras, queue, ring, turns, blocks, PLAN: gl.constexpr, ME: gl.constexpr):
    # Holding subtiles back takes registers, which FP8's partial sums and the activations need.
    spare_registers: gl.constexpr = not PLAN.fp8 and (PLAN.kind == "linear" or PLAN.kind == "weight_grad")
    through_tma: gl.constexpr = extras.scatter is None and PLAN.accumulate is None
    if PLAN.schedule == "cooperative" and PLAN.block_m == 2 * SIDE and spare_registers and through_tma:
        _store_during_next_tile(results, extras, queue, ring, blocks, PLAN, ME)
    else:
        _store_after_each_tile(results, extras, queue, ring, turns, blocks, PLAN, ME)
    tma_store_wait(0)


@jit
def _store_during_next_tile(results, extras, queue, ring, blocks, PLAN: gl.constexpr, ME: gl.constexpr):
    """A rounded result takes half the registers that its GEMM did, and waits there while the next tile starts."""
    zero = gl.to_tensor(0)
    work = Work(zero, zero, zero, zero + PLAN.m_tiles, zero)  # a tile with no rows, whose stores are clipped
    accumulator = zero_accumulator(PLAN)
    number, stores, step = 0, 0, 0
    while work.expert >= 0:
        subtiles = to_subtiles(accumulator, PLAN)
        patch = _patch_of(subtiles, work, ME, extras, PLAN)
        held = finish(subtiles, patch, results, extras, (Staging(blocks, stores),), None, PLAN, hold, None, None)
        work = take(queue, number)
        accumulator, stores, step = _next_accumulator(work, extras, ring, step, held, PLAN, ME)
        number += 1


@jit
def _next_accumulator(work, extras, ring, step, held, PLAN: gl.constexpr, ME: gl.constexpr):
    """Sends the held subtiles off, whether or not there is anything to multiply meanwhile."""
    steps = gl.where(work.expert >= 0, _steps_of(work, PLAN), 0)
    if work.expert >= 0 and _has_rows(work, ME, PLAN):
        depth = _depth_of(work, PLAN)
        accumulators, stores = main_loop(ring, step, depth, held, None, extras.gather is not None, ME, 1, PLAN)
        accumulator = accumulators[0]
    else:
        _pass_on(ring, step, steps)
        staging = held[0]
        for i in gl.static_range(1, len(held)):
            staging = send(staging, *held[i], PLAN)
        accumulator, stores = zero_accumulator(PLAN), staging.stores
    return accumulator, stores, step + steps


@jit
def _store_after_each_tile(results, extras, queue, ring, turns, blocks, PLAN: gl.constexpr, ME: gl.constexpr):
    PINGPONG: gl.constexpr = PLAN.schedule == "pingpong"
    PARTS: gl.constexpr = PLAN.block_m // SIDE // (1 if PINGPONG else 2)
    FIRST: gl.constexpr = 0 if PINGPONG else ME * PARTS
    work, number, step, stores = take(queue, 0), 0, 0, 0
    while work.expert >= 0:
        steps = _steps_of(work, PLAN) + PLAN.saved_subtiles
        if not PINGPONG or number % 2 == ME:
            if PINGPONG:
                mbarrier.wait(turns.index(ME), (number // 2 & 1) ^ (1 - ME))
            job = (work, step, results, extras, ring, turns.index(1 - ME), Staging(blocks, stores))
            if PARTS == 2 and _has_rows(work, FIRST + 1, PLAN):
                stores = _do_parts(*job, FIRST, 2, PLAN)
            elif PINGPONG or _has_rows(work, FIRST, PLAN):
                stores = _do_parts(*job, FIRST, 1, PLAN)
            else:
                _pass_on(ring, step, steps)
        step += steps
        number += 1
        work = take(queue, number)


@jit
def _do_parts(
    work, step, results, extras, ring, next_turn, sink, FIRST: gl.constexpr, PARTS: gl.constexpr, PLAN: gl.constexpr
):
    if PLAN.fp8:
        left, right = scaled_loop(ring, step, work, extras, FIRST, PLAN)
    else:
        GATHERED: gl.constexpr = extras.gather is not None
        accumulators, _ = main_loop(ring, step, _depth_of(work, PLAN), (sink,), next_turn, GATHERED, FIRST, PARTS, PLAN)
    for part in gl.static_range(PARTS):
        subtiles = _subtiles_of_halves(left, right, PLAN) if PLAN.fp8 else to_subtiles(accumulators[part], PLAN)
        patch = _patch_of(subtiles, work, FIRST + part, extras, PLAN)
        saved = Saved(ring, step + _steps_of(work, PLAN), FIRST + part)
        sink = finish(subtiles, patch, results, extras, sink, saved, PLAN, store, step_of_saved, take_saved)
    return sink.stores


@jit
def _subtiles_of_halves(left, right, PLAN: gl.constexpr):
    """Those of the gate come first. In the FP8 copy of interleaved weights, each half has one of gate and one of up."""
    subtiles = cut_columns(left, PLAN.subtile) + cut_columns(right, PLAN.subtile)
    if PLAN.kind == "activate" and PLAN.interleaved:
        subtiles = (subtiles[0], subtiles[2], subtiles[1], subtiles[3])
    return subtiles


@jit
def _pass_on(ring, first_step, steps):
    for step in range(first_step, first_step + steps):
        wait_until_full(ring, step)
        release(ring, step)


@jit
def _rows_of(work, part, PLAN: gl.constexpr):
    """The first row of a block of the tile, and the end of the rows that the tile may write."""
    top = work.m * PLAN.block_m + part * SIDE + (0 if PLAN.kind == "weight_grad" else work.start)
    end = PLAN.a_width if PLAN.kind == "weight_grad" else work.end
    return top, end


@jit
def _has_rows(work, part, PLAN: gl.constexpr):
    top, end = _rows_of(work, part, PLAN)
    return top < end


@jit
def _patch_of(subtiles, work, part, extras, PLAN: gl.constexpr):
    top, end = _rows_of(work, part, PLAN)
    rows = top + gl.arange(0, SIDE, gl.SliceLayout(1, subtiles[0].type.layout))
    columns = gl.arange(0, PLAN.subtile, gl.SliceLayout(0, subtiles[0].type.layout))
    return Patch(work.expert, top, end, work.n, rows, columns, row_scales(rows, end, extras))


@jit
def _depth_of(work, PLAN: gl.constexpr):
    if PLAN.kind == "weight_grad":
        depth = gl.maximum(work.end - work.start, 1)
    else:  # a tail starts on a step of its own
        depth = (PLAN.a_width + SIDE - 1) // SIDE * SIDE + (0 if PLAN.tail is None else PLAN.tail.a_width)
    return depth


@jit
def _steps_of(work, PLAN: gl.constexpr):
    return (_depth_of(work, PLAN) + SIDE - 1) // SIDE
