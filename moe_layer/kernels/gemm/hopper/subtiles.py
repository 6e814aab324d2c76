"""How the epilogue's subtiles reach memory, and how saved ones come back."""

from typing import Any, NamedTuple

from moe_layer.kernels.gemm.epilogue import result_at
from moe_layer.kernels.gemm.hopper.gluon import barrier, fence_async_shared, gl, jit, pinned, tma_store, tma_store_wait
from moe_layer.kernels.gemm.hopper.ring import SIDE, a_block, as_fp8, as_matrix, by_rows, release, wait_until_full


class Staging(NamedTuple):
    """A consumer's blocks for TMA to store from, used in turn."""

    blocks: Any
    stores: Any


@jit
def store(sink, result, value, patch, column, PLAN: gl.constexpr, HIDDEN: gl.constexpr):
    if PLAN.accumulate is not None:
        _add_to(result, value, patch, column, PLAN)
    elif isinstance(result, gl.tensor):
        _scatter(result, value, patch, column, sink.blocks, PLAN)
    else:
        value = value if value.dtype == gl.float8e4nv else value.to(result.dtype)
        sink = send(sink, result, value, result_at(patch, column, PLAN), PLAN)
    return sink


@jit
def hold(sink, result, value, patch, column, PLAN: gl.constexpr, HIDDEN: gl.constexpr):
    """Keeps a subtile in registers. This sink is a `Staging`, then `send`'s arguments for each subtile."""
    return sink + ((result, pinned(value.to(result.dtype)), result_at(patch, column, PLAN)),)


@jit
def send(staging, descriptor, value, coordinates, PLAN: gl.constexpr):
    COUNT: gl.constexpr = staging.blocks.shape[0]
    block = staging.blocks.index(staging.stores % COUNT)
    matrix = as_fp8(block, [SIDE, 2 * SIDE]) if value.dtype == gl.float8e4nv else as_matrix(block, SIDE, SIDE)
    tma_store_wait(COUNT - 1)
    (matrix.permute((1, 0)) if PLAN.out_transposed else matrix).store(value)
    fence_async_shared()
    tma_store(descriptor, coordinates, block)
    return Staging(staging.blocks, staging.stores + 1)


@jit
def _scatter(result, value, patch, column, scatter, PLAN: gl.constexpr):
    """Hopper's TMA cannot scatter, so threads write the rows. These kernels have the indices for staging."""
    rows, columns = by_rows(SIDE, SIDE)
    targets = gl.load(scatter + patch.top + rows, patch.top + rows < patch.end, -1)
    value = gl.convert_layout(value.to(result.dtype.element_ty), rows.type.layout.parent)
    columns = columns[None, :]
    inside = (targets >= 0)[:, None] & (columns // 8 < (PLAN.width - column) // 8)
    gl.store(result + targets.to(gl.int64)[:, None] * PLAN.width + columns + column, value, inside)


@jit
def _add_to(total, value, patch, column, PLAN: gl.constexpr):
    """One thread adds to each element, so this repeats bit for bit. Unlike a load, an atomic add never waits."""
    rows, columns = patch.rows[:, None], column + patch.columns[None, :]
    total += patch.expert.to(gl.int64) * PLAN.out_strides[0]
    targets = total + (rows * PLAN.out_strides[1] + columns * PLAN.out_strides[2])
    if PLAN.a_width % SIDE == 0 and PLAN.width % SIDE == 0:
        if column < PLAN.width:
            _add(targets, value, None, PLAN)
    else:
        _add(targets, value, (rows < patch.end) & (columns < PLAN.width), PLAN)


@jit
def _add(targets, value, inside, PLAN: gl.constexpr):
    if PLAN.unset:
        gl.store(targets, value * PLAN.accumulate, inside)
    else:
        gl.atomic_add(targets, value * PLAN.accumulate, inside, sem="relaxed")


class Saved(NamedTuple):
    """Where a consumer finds subtiles of the saved GEMM: one in each step of the ring, after the tile's operands."""

    ring: Any
    step: Any
    part: Any


@jit
def step_of_saved(saved, patch, column, HALF: gl.constexpr, PLAN: gl.constexpr):
    subtile = (column - patch.n * PLAN.block_n) // SIDE
    return saved.step + subtile * (1 + PLAN.gated) + HALF


@jit
def take_saved(saved, step, like, PLAN: gl.constexpr):
    stage = wait_until_full(saved.ring, step)
    values = a_block(saved.ring, stage, saved.part, PLAN).load(like.type.layout)
    barrier()  # one thread speaks for all four warps
    release(saved.ring, step)
    return values.to(gl.float32)
