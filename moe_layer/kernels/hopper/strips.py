"""How the epilogue's strips reach memory, and how saved ones come back."""

from typing import Any, NamedTuple

from moe_layer.kernels.epilogue import result_at
from moe_layer.kernels.hopper.gluon import fence_async_shared, gl, jit, tma_store, tma_store_wait
from moe_layer.kernels.hopper.ring import SIDE, as_matrix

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
        value, block = value.to(result.dtype), sink.blocks.index(sink.stores % COUNT)
        matrix = as_matrix(block, SIDE, SIDE)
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


_V = {
    "2": ([[0, 1], [8, 0], [0, 8], [0, 16], [0, 32]], [[0, 2], [0, 4], [1, 0], [2, 0], [4, 0]]),
    "4": ([[0, 1], [0, 2], [8, 0], [0, 16], [0, 32]], [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]),
    "8": ([[0, 1], [0, 2], [0, 4], [16, 0], [32, 0]], [[0, 8], [0, 16], [0, 32], [1, 0], [2, 0]]),
}
_L2 = gl.constexpr(gl.DistributedLinearLayout(*_V["2"], [[16, 0], [32, 0]], [], [64, 64]))
_L4 = gl.constexpr(gl.DistributedLinearLayout(*_V["4"], [[16, 0], [32, 0]], [], [64, 64]))


@jit
def load_saved(saved, patch, column, PLAN: gl.constexpr):
    L: gl.constexpr = _L2 if PLAN.band % 4 == 1 else _ROW_LAYOUT if PLAN.band % 4 == 2 else _L4
    rows = patch.top + gl.arange(0, SIDE, gl.SliceLayout(1, L))
    columns = gl.arange(0, SIDE, gl.SliceLayout(0, L))[None, :]
    inside = (rows < patch.end)[:, None]
    if PLAN.width % PLAN.block_n != 0:
        inside &= columns // 8 < (PLAN.width - column) // 8
    return gl.load(saved + rows.to(gl.int64)[:, None] * PLAN.hidden_width + columns + column, inside, 0.0)


@jit
def widen(loaded, like):
    return gl.convert_layout(loaded, like.type.layout).to(gl.float32)


@jit
def prefetch_saved(saved, top, end, n, ROWS: gl.constexpr, PLAN: gl.constexpr):
    """Brings the tile's saved product into L2 during the main loop: all programs reach their epilogues at once."""
    if PLAN.band % 4 != 3:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
        rows = gl.minimum(top + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), end - 1)
        columns = n * PLAN.block_n + 32 * gl.arange(0, PLAN.block_n // 32, gl.SliceLayout(0, LAYOUT))
        pointers = saved + rows.to(gl.int64)[:, None] * PLAN.hidden_width + gl.minimum(columns, PLAN.width - 1)[None, :]
        for half in gl.static_range(1 + PLAN.gated):
            address = (pointers + half * PLAN.width).to(gl.int64)
            gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [address], gl.int32, False, 1)
