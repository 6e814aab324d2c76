"""One consumer's share of one tile: its steps through the ring, on the tensor cores."""

from moe_layer.kernels.gemm.hopper.gluon import (
    barrier,
    fence_async_shared,
    gl,
    jit,
    mbarrier,
    pinned,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)
from moe_layer.kernels.gemm.hopper.ring import SIDE, a_block, as_fp8, as_matrix, release, wait_until_full
from moe_layer.kernels.gemm.hopper.subtiles import Staging, send

_INSTRUCTION_DEPTH = gl.constexpr(16)


@jit
def zero_accumulator(PLAN: gl.constexpr):
    N: gl.constexpr = PLAN.block_n
    return gl.zeros((SIDE, N), gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16]))


@jit
def main_loop(
    ring,
    first_step,
    depth,
    held,
    next_turn,
    GATHERED: gl.constexpr,
    FIRST: gl.constexpr,
    PARTS: gl.constexpr,
    PLAN: gl.constexpr,
):
    """Returns a GEMM for each of PARTS blocks of rows, and the count of stores. `held` is a `Staging` and the last
    tile's subtiles, one of which leaves after each of the first steps. In ping-pong, `next_turn` wakes the other side.

    The first step stands apart. If zeros could bypass it, ptxas would wait for every instruction's result.
    """
    # Not in ping-pong: the other consumer must not start until all of this one's steps have arrived.
    SHORT_END: gl.constexpr = PLAN.kind == "weight_grad" and PARTS == 1 and PLAN.schedule != "pingpong"
    end = first_step + gl.maximum((depth + (_INSTRUCTION_DEPTH if SHORT_END else SIDE) - 1) // SIDE, 1)
    stage, b = _operands(ring, first_step, GATHERED, PLAN)
    upper = warpgroup_mma(_a_operand(ring, stage, FIRST, PLAN), b, zero_accumulator(PLAN), use_acc=False, is_async=True)
    if PARTS == 2:
        a = _a_operand(ring, stage, FIRST + 1, PLAN)
        lower = warpgroup_mma(a, b, zero_accumulator(PLAN), use_acc=False, is_async=True)

    blocks, stores = held[0].blocks, held[0].stores
    for i in range(1, max(len(held), 2)):  # unrolled, it would double the time that compiling takes
        for subtile in gl.static_range(1, len(held)):
            if i == subtile:
                stores = send(Staging(blocks, stores), *held[subtile], PLAN).stores
        start = gl.minimum(first_step + i, end)  # not carried over: Triton 3.6 would lose its updates
        stop = gl.where(i + 1 < len(held), gl.minimum(start + 1, end), end)
        for step in range(start, stop):
            stage, b = _operands(ring, step, GATHERED, PLAN)
            upper = warpgroup_mma(_a_operand(ring, stage, FIRST, PLAN), b, upper, is_async=True)
            if PARTS == 2:
                lower = warpgroup_mma(_a_operand(ring, stage, FIRST + 1, PLAN), b, lower, is_async=True)
                waited = warpgroup_mma_wait(2, deps=(upper, lower))
                upper, lower = warpgroup_mma_init(waited[0]), warpgroup_mma_init(waited[1])
            else:
                upper = warpgroup_mma_init(warpgroup_mma_wait(1, deps=(upper,)))
            release(ring, step - 1)

    if PLAN.schedule == "pingpong":
        mbarrier.arrive(next_turn)
    accumulators = warpgroup_mma_wait(0, deps=(upper, lower)) if PARTS == 2 else (warpgroup_mma_wait(0, deps=(upper,)),)
    release(ring, end - 1)
    if SHORT_END:
        accumulators = (
            _short_step(accumulators[0], ring, end, depth - (end - first_step) * SIDE, GATHERED, FIRST, PLAN),
        )
    return accumulators, stores


@jit
def _short_step(accumulator, ring, step, depth, GATHERED: gl.constexpr, PART: gl.constexpr, PLAN: gl.constexpr):
    """An expert's last rows in a weight gradient, with no more instructions than they need."""
    if depth > 0:
        stage, b = _operands(ring, step, GATHERED, PLAN)
        a = as_matrix(a_block(ring, stage, PART, PLAN), SIDE, SIDE)
        for top in gl.static_range(0, SIDE - _INSTRUCTION_DEPTH, _INSTRUCTION_DEPTH):
            if depth > top:
                rows = a.slice(top, _INSTRUCTION_DEPTH).permute((1, 0))
                accumulator = warpgroup_mma(rows, b.slice(top, _INSTRUCTION_DEPTH), accumulator)
        barrier()
        release(ring, step)
    return accumulator


@jit
def _operands(ring, step, GATHERED: gl.constexpr, PLAN: gl.constexpr):
    """Waits for a step, and returns its stage and its second operand."""
    stage = wait_until_full(ring, step)
    if GATHERED:
        fence_async_shared()  # async copies write through the generic proxy, and tensor cores read through another
    if PLAN.kind == "weight_grad" or PLAN.b_transposed:
        b = as_matrix(ring.b.index(stage), SIDE, PLAN.block_n)
    else:
        b = as_matrix(ring.b.index(stage), PLAN.block_n, SIDE).permute((1, 0))
    return stage, b


@jit
def _a_operand(ring, stage, part, PLAN: gl.constexpr):
    block = as_matrix(a_block(ring, stage, part, PLAN), SIDE, SIDE)
    return block.permute((1, 0)) if PLAN.kind == "weight_grad" else block


@jit
def scaled_loop(ring, first_step, work, extras, PART: gl.constexpr, PLAN: gl.constexpr):
    """FP8, as the tile's left and right halves. Tensor cores sum FP8 in fewer bits than fp32's, so they sum one block
    at a time, which is then scaled and added here. Meanwhile the other consumer has the tensor cores."""
    BLOCK: gl.constexpr = 2 * SIDE
    STEPS: gl.constexpr = PLAN.steps
    BLOCKS: gl.constexpr = (PLAN.columns + BLOCK - 1) // BLOCK
    # Where the gate's columns end in the middle of a block, each tile's up columns lie in two.
    STRADDLES: gl.constexpr = PLAN.paired_columns and PLAN.width % BLOCK != 0
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 32])
    if PLAN.paired_columns:
        left_block, right_block = work.n, work.n + PLAN.width // BLOCK
    else:
        left_block, right_block = 2 * work.n, gl.minimum(2 * work.n + 1, BLOCKS - 1)
    scales = extras.b_scales + work.expert * (BLOCKS * STEPS)
    left = gl.zeros((SIDE, BLOCK), gl.float32, LAYOUT)
    right, partial = left, left
    for k in range(STEPS):
        stage = wait_until_full(ring, first_step + k)
        if extras.gather is not None:
            fence_async_shared()
        left_scale, right_scale = gl.load(scales + left_block * STEPS + k), gl.load(scales + right_block * STEPS + k)
        if STRADDLES:
            next_scale = gl.load(scales + gl.minimum(right_block + 1, BLOCKS - 1) * STEPS + k)
        row_scales = ring.scales.index(stage).slice(PART * SIDE, SIDE).load(gl.SliceLayout(1, LAYOUT))
        a, b = as_fp8(a_block(ring, stage, PART, PLAN), [SIDE, BLOCK]), as_fp8(ring.b.index(stage), [2, BLOCK, BLOCK])
        partial = _block_mma(a, b.index(0), partial)
        left += partial * (row_scales * left_scale)[:, None]
        # LLVM would put this sum after the next product, and around an activation ptxas then runs out of registers.
        if PLAN.kind != "linear":
            left = pinned(left)
        partial = _block_mma(a, b.index(1), partial)
        barrier()
        release(ring, first_step + k)
        if STRADDLES:
            is_first = gl.arange(0, BLOCK, gl.SliceLayout(0, LAYOUT))[None, :] < SIDE
            right += partial * (row_scales[:, None] * gl.where(is_first, right_scale, next_scale))
        else:
            right += partial * (row_scales * right_scale)[:, None]
    return left, right


@jit
def _block_mma(a, b, registers):
    accumulator = warpgroup_mma(a, b.permute((1, 0)), registers, use_acc=False, is_async=True)
    return warpgroup_mma_wait(0, deps=(accumulator,))
