"""How the epilogue's strips reach memory, and how saved ones come back."""

from typing import Any, NamedTuple

from moe_layer.kernels.epilogue import result_at
from moe_layer.kernels.hopper.gluon import barrier, fence_async_shared, gl, jit, mbarrier, tma_store, tma_store_wait
from moe_layer.kernels.hopper.ring import SIDE, a_block, as_fp8, as_matrix, wait_until_full

_ROW_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


class Staging(NamedTuple):
    """A multiplier's blocks for TMA to store from, used in turn."""

    blocks: Any
    stores: Any


@jit
def store(sink, result, value, patch, column, PLAN: gl.constexpr, HIDDEN: gl.constexpr):
    if isinstance(result, gl.tensor):
        _scatter(result, value, patch, column, sink.blocks, PLAN)
    else:
        COUNT: gl.constexpr = sink.blocks.shape[0]
        block = sink.blocks.index(sink.stores % COUNT)
        if value.dtype == gl.float8e4nv:
            matrix = as_fp8(block, [SIDE, 2 * SIDE])
        else:
            value, matrix = value.to(result.dtype), as_matrix(block, SIDE, SIDE)
        tma_store_wait(COUNT - 1)
        (matrix.permute((1, 0)) if PLAN.out_transposed else matrix).store(value)
        fence_async_shared()
        tma_store(result, result_at(patch, column, PLAN), block)
    return Staging(sink.blocks, sink.stores + 1)


@jit
def _scatter(result, value, patch, column, scatter, PLAN: gl.constexpr):
    """Hopper's TMA cannot scatter, so threads write the rows. These kernels have the indices for staging."""
    rows = patch.top + gl.arange(0, SIDE, gl.SliceLayout(1, _ROW_LAYOUT))
    targets = gl.load(scatter + rows, rows < patch.end, -1)
    columns = gl.arange(0, SIDE, gl.SliceLayout(0, _ROW_LAYOUT))[None, :]
    value = gl.convert_layout(value.to(result.dtype.element_ty), _ROW_LAYOUT)
    inside = (targets >= 0)[:, None] & (columns // 8 < (PLAN.width - column) // 8)
    gl.store(result + targets.to(gl.int64)[:, None] * PLAN.width + columns + column, value, inside)


class Saved(NamedTuple):
    """Where a multiplier finds strips of the saved product: one in each step of the ring, after the tile's operands."""

    ring: Any
    step: Any
    part: Any


@jit
def step_of_saved(saved, patch, column, HALF: gl.constexpr, PLAN: gl.constexpr):
    strip = (column - patch.n * PLAN.block_n) // SIDE
    return saved.step + strip * (1 + PLAN.gated) + HALF


@jit
def take_saved(saved, step, like, PLAN: gl.constexpr):
    stage = wait_until_full(saved.ring, step, PLAN)
    values = a_block(saved.ring, stage, saved.part, PLAN).load(like.type.layout)
    barrier()  # one thread speaks for all four warps
    mbarrier.arrive(saved.ring.empty.index(stage))
    return values.to(gl.float32)
