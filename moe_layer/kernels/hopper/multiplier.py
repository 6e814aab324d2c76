"""The two multipliers, four warps each.

Cooperative and grid: they share every tile, top half and bottom half. Ping-pong: they take whole tiles in turn, so that
one multiplies while the other stores. Either way, 64 rows that lie past an expert's end are not multiplied.
"""

from moe_layer.kernels.epilogue import Patch, finish, to_strips
from moe_layer.kernels.hopper.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from moe_layer.kernels.hopper.ring import SIDE, a_block, as_fp8, as_matrix, wait_until_full
from moe_layer.kernels.hopper.strips import Saved, Staging, step_of_saved, store, take_saved
from moe_layer.kernels.schedule import locate, read_entry, tile_count


@jit
def multiply(results, extras, table, ring, turns, staging, PLAN: gl.constexpr, ME: gl.constexpr):
    PINGPONG: gl.constexpr = PLAN.schedule == "pingpong"
    PARTS: gl.constexpr = PLAN.block_m // SIDE // (1 if PINGPONG else 2)
    FIRST: gl.constexpr = 0 if PINGPONG else ME * PARTS
    tiles = tile_count(table, PLAN)
    entry = read_entry(table, gl.minimum(gl.program_id(0), tiles - 1), PLAN)
    step, stores, seen = 0, 0, 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        work = locate(entry, tile, PLAN)
        entry = read_entry(table, gl.minimum(tile + gl.num_programs(0), tiles - 1), PLAN)  # hides its latency
        steps = _steps_of(work, PLAN)
        top = work.m * PLAN.block_m + FIRST * SIDE + (0 if PLAN.kind == "weight_grad" else work.start)
        end = PLAN.a_width if PLAN.kind == "weight_grad" else work.end

        if not PINGPONG or seen % 2 == ME:
            if PINGPONG:
                mbarrier.wait(turns.index(ME), (seen // 2 & 1) ^ (1 - ME))
            job = (work, top, end, step, steps, results, extras, ring, turns, Staging(staging, stores))
            if PARTS == 2 and end - top > SIDE:
                stores = _do_parts(*job, FIRST, 2, PLAN, ME)
            elif PINGPONG or end > top:
                stores = _do_parts(*job, FIRST, 1, PLAN, ME)
            else:
                _pass_on(ring, step, steps + PLAN.saved_strips, PLAN)
        step += steps + PLAN.saved_strips
        seen += 1
    tma_store_wait(0)


@jit
def _steps_of(work, PLAN: gl.constexpr):
    depth = work.end - work.start if PLAN.kind == "weight_grad" else PLAN.a_width
    return (depth + SIDE - 1) // SIDE + (0 if PLAN.tail is None else (PLAN.tail.a_width + SIDE - 1) // SIDE)


@jit
def _do_parts(
    work,
    top,
    end,
    step,
    steps,
    results,
    extras,
    ring,
    turns,
    sink,
    FIRST: gl.constexpr,
    PARTS: gl.constexpr,
    PLAN: gl.constexpr,
    ME: gl.constexpr,
):
    if PLAN.fp8:
        left, right = _scaled_loop(ring, step, work, extras, FIRST, PLAN)
    else:
        products = _main_loop(ring, turns, step, steps, extras.gather is not None, FIRST, PARTS, PLAN, ME)
    for part in gl.static_range(PARTS):
        strips = to_strips(left, PLAN) + to_strips(right, PLAN) if PLAN.fp8 else to_strips(products[part], PLAN)
        rows = top + part * SIDE + gl.arange(0, SIDE, gl.SliceLayout(1, strips[0].type.layout))
        columns = gl.arange(0, PLAN.strip, gl.SliceLayout(0, strips[0].type.layout))
        patch = Patch(work.expert, top + part * SIDE, end, work.n, rows, columns)
        saved = Saved(ring, step + steps, FIRST + part)
        sink = finish(strips, patch, results, extras, sink, saved, PLAN, store, step_of_saved, take_saved)
    return sink.stores


@jit
def _main_loop(
    ring,
    turns,
    first_step,
    steps,
    GATHERED: gl.constexpr,
    FIRST: gl.constexpr,
    PARTS: gl.constexpr,
    PLAN: gl.constexpr,
    ME: gl.constexpr,
):
    N: gl.constexpr = PLAN.block_n
    zeros = gl.zeros((SIDE, N), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16]))
    upper = warpgroup_mma_init(zeros)
    lower = warpgroup_mma_init(zeros)
    for step in range(first_step, first_step + steps):
        stage = wait_until_full(ring, step, PLAN)
        if GATHERED:
            fence_async_shared()  # async copies write through the generic proxy, and tensor cores read through another
        if PLAN.kind == "weight_grad" or PLAN.b_transposed:
            b = as_matrix(ring.b.index(stage), SIDE, N)
        else:
            b = as_matrix(ring.b.index(stage), N, SIDE).permute((1, 0))
        upper = warpgroup_mma(_a_operand(ring, stage, FIRST, PLAN), b, upper, is_async=True)
        if PARTS == 2:
            lower = warpgroup_mma(_a_operand(ring, stage, FIRST + 1, PLAN), b, lower, is_async=True)
            waited = warpgroup_mma_wait(2, deps=(upper, lower))
            upper, lower = warpgroup_mma_init(waited[0]), warpgroup_mma_init(waited[1])
        else:
            upper = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(upper,)))
        _release_before(ring, step, step > first_step, PLAN)

    if PLAN.schedule == "pingpong":
        mbarrier.arrive(turns.index(1 - ME))
    if PARTS == 2:
        products = warpgroup_mma_wait(0, deps=(upper, lower))
    else:
        products = (warpgroup_mma_wait(0, deps=(upper,)),)
    _release_before(ring, first_step + steps, steps > 0, PLAN)
    return products


@jit
def _scaled_loop(ring, first_step, work, extras, PART: gl.constexpr, PLAN: gl.constexpr):
    """FP8, as the tile's left and right halves. Tensor cores sum FP8 in fewer bits than fp32's, so they sum one block
    at a time, which is then scaled and added here. Meanwhile the other multiplier has the tensor cores."""
    BLOCK: gl.constexpr = 2 * SIDE
    STEPS: gl.constexpr = PLAN.a_width // SIDE
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 32])
    if PLAN.paired_columns:
        left_block, right_block = work.n, work.n + PLAN.width // BLOCK
    else:
        left_block, right_block = 2 * work.n, gl.minimum(2 * work.n + 1, PLAN.columns // BLOCK - 1)
    scales = extras.b_scales + work.expert * (PLAN.columns // BLOCK * STEPS)
    left = gl.zeros((SIDE, BLOCK), gl.float32, LAYOUT)
    right, partial = left, left
    for k in range(STEPS):
        stage = wait_until_full(ring, first_step + k, PLAN)
        if extras.gather is not None:
            fence_async_shared()
        left_scale, right_scale = gl.load(scales + left_block * STEPS + k), gl.load(scales + right_block * STEPS + k)
        row_scales = ring.scales.index(stage).slice(PART * SIDE, SIDE).load(gl.SliceLayout(1, LAYOUT))
        a, b = as_fp8(a_block(ring, stage, PART, PLAN), [SIDE, BLOCK]), as_fp8(ring.b.index(stage), [2, BLOCK, BLOCK])
        partial = _block_product(a, b.index(0), partial)
        left += partial * (row_scales * left_scale)[:, None]
        partial = _block_product(a, b.index(1), partial)
        barrier()
        mbarrier.arrive(ring.empty.index(stage))
        right += partial * (row_scales * right_scale)[:, None]
    return left, right


@jit
def _block_product(a, b, registers):
    product = warpgroup_mma(a, b.permute((1, 0)), registers, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, deps=(product,))


@jit
def _a_operand(ring, stage, part, PLAN: gl.constexpr):
    block = as_matrix(a_block(ring, stage, part, PLAN), SIDE, SIDE)
    return block.permute((1, 0)) if PLAN.kind == "weight_grad" else block


@jit
def _release_before(ring, step, condition, PLAN: gl.constexpr):
    mbarrier.arrive(ring.empty.index((step + PLAN.stages - 1) % PLAN.stages), pred=condition)


@jit
def _pass_on(ring, first_step, steps, PLAN: gl.constexpr):
    for step in range(first_step, first_step + steps):
        mbarrier.arrive(ring.empty.index(wait_until_full(ring, step, PLAN)))
