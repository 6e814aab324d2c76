"""The grouped GEMMs in plain Triton, for any GPU: find a tile, multiply, finish.

Each operand is a pointer or, where the GPU has TMA and the operand suits it, a descriptor.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.gemm import descriptors
from moe_layer.kernels.gemm.descriptors import ragged_at
from moe_layer.kernels.gemm.epilogue import Patch, Results, finish, result_at, row_scales, to_subtiles
from moe_layer.kernels.gemm.plan import (
    Gemm,
    Plan,
    Shape,
    Tile,
    hidden_halves,
    kernel_name,
    kernel_work,
    plan_for,
    table_for,
)
from moe_layer.kernels.gemm.schedule import keep_on_xcd, locate, read_entry, tile_count
from moe_layer.kernels.runtime.launch import Gpu, launch

SCHEDULES = ("grid", "persistent", "flat")


def run(gemm: Gemm, tile: Tile, gpu: Gpu) -> None:
    if gemm.tail is not None:
        tile = tile._replace(schedule="grid")  # only then can the tail reuse the stages' shared memory
    plan = plan_for(gemm, tile, gpu, subtile=64 if gemm.kind == "activation_grad" else 128)
    table = table_for(gemm, tile)
    programs = (table.shape[0] - 1) * plan.tiles_per_slot
    if tile.schedule != "grid":
        programs = min(
            programs, (gpu.sms - gemm.groups.spare_sms) * max(gpu.shared_memory // shared_memory(tile, gemm.shape), 1)
        )
    operands: tuple[Any, ...] = (gemm.a, gemm.b, gemm.out, *hidden_halves(gemm))
    if tile.tma:
        operands = _described(gemm, plan, *operands)
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    launch(_kernel, (programs,), gemm.a.device, *operands, gemm.tail, gemm.extras, table, plan, **options)


def shared_memory(tile: Tile, shape: Shape) -> int:
    """An upper estimate, in bytes. A persistent kernel cannot lend its stages to the epilogue."""
    itemsize = shape.dtype.itemsize
    # Indices loaded inside the loop take up about half of the pipeline's depth.
    buffers = tile.stages // 2 + 1 if shape.kind == "weight_grad" and shape.gathered else tile.stages
    stages = buffers * (tile.block_m + tile.block_n) * tile.block_k * itemsize
    epilogue = tile.block_m * min(tile.block_n, 128) * itemsize
    return 2048 * (buffers > 2) + (max(stages, 2 * epilogue) if tile.schedule == "grid" else stages + epilogue)


def _described(gemm: Gemm, plan: Plan, a: Tensor, b: Tensor, *results: Tensor | None) -> tuple[Any, ...]:
    def describe(tensor: Tensor | None, view: Any, box: list[int]) -> Any:
        if tensor is None or not descriptors.suits_tma(tensor):
            return tensor
        return descriptors.Descriptor(tensor, *view(tensor, box))

    M, N, K = plan.block_m, plan.block_n, plan.block_k
    gathered, scattered = gemm.extras.gather is not None, gemm.extras.scatter is not None
    if plan.kind == "weight_grad":
        out = results[0] if plan.accumulate else describe(results[0], descriptors.per_expert, [M, plan.subtile])
        a = a if gathered else describe(a, descriptors.ragged, [K, M])
        return a, describe(b, descriptors.ragged, [K, N]), out, None, None
    if not plan.paired_columns:
        b = describe(b, descriptors.per_expert, [N, K])
    elif not plan.b_transposed:
        b = describe(b, descriptors.gate_and_up, [N, K])
    a = a if gathered else describe(a, descriptors.ragged, [M, K])
    return a, b, *(r if scattered else describe(r, descriptors.ragged, [M, plan.subtile]) for r in results)


@triton.jit(repr=kernel_name, launch_metadata=kernel_work)
def _kernel(a, b, out, gate, up, tail, extras, table, PLAN: tl.constexpr):
    results = Results(out, gate, up, None)
    tiles, program = tile_count(table, PLAN), tl.program_id(0)
    if PLAN.schedule == "grid":
        if program < tiles:  # the grid is a bound, worked out from shapes alone
            _do_tile(a, b, tail, results, extras, table, keep_on_xcd(program, tiles, PLAN.xcds), PLAN)
    else:
        first = keep_on_xcd(program, tl.num_programs(0), PLAN.xcds)
        for tile in tl.range(first, tiles, tl.num_programs(0), flatten=PLAN.schedule == "flat"):
            _do_tile(a, b, tail, results, extras, table, tile, PLAN)


@triton.jit
def _do_tile(a, b, tail, results, extras, table, tile, PLAN: tl.constexpr):
    M: tl.constexpr = PLAN.block_m
    N: tl.constexpr = PLAN.block_n
    work = locate(read_entry(table, tile, PLAN), tile, PLAN)
    top = work.m * M + (0 if PLAN.kind == "weight_grad" else work.start)
    end = PLAN.a_width if PLAN.kind == "weight_grad" else work.end

    accumulator = _multiply(a, b, extras.gather, work, top, tl.zeros((M, N), tl.float32), PLAN)
    if tail is not None:
        TAIL: tl.constexpr = PLAN.tail
        accumulator = _multiply(tail.a, tail.b, None, work, top, accumulator, TAIL)

    rows = top + tl.arange(0, M)
    patch = Patch(work.expert, top, end, work.n, rows, tl.arange(0, PLAN.subtile), row_scales(rows, end, extras))
    sink = patch.rows if extras.scatter is None else tl.load(extras.scatter + patch.rows, patch.rows < end, -1)
    finish(
        to_subtiles(accumulator, PLAN), patch, results, extras, sink, extras.saved, PLAN, _store, _load_saved, _widen
    )


@triton.jit
def _multiply(a, b, gather, work, top, accumulator, PLAN: tl.constexpr):
    if PLAN.kind != "weight_grad":
        span = _span(gather, top, work.end, PLAN.block_m, PLAN)
    for k in range(0, work.end - work.start if PLAN.kind == "weight_grad" else PLAN.a_width, PLAN.block_k):
        if PLAN.kind == "weight_grad":
            a_span = _span(gather, work.start + k, work.end, PLAN.block_k, PLAN)
            b_span = _span(None, work.start + k, work.end, PLAN.block_k, PLAN)
            left = tl.trans(_load_rows(a, a_span, top, PLAN.block_m, PLAN.a_width))
            right = _load_rows(b, b_span, work.n * PLAN.block_n, PLAN.block_n, PLAN.columns)
        else:
            left = _load_rows(a, span, k, PLAN.block_k, PLAN.a_width)
            right = _load_weights(b, work, k, PLAN)
        accumulator = tl.dot(left, right, accumulator, input_precision=PLAN.precision)
    return accumulator


class _Span(NamedTuple):
    """Consecutive rows in expert order, and the rows of an operand that they read."""

    top: tl.tensor
    end: tl.tensor
    sources: tl.tensor
    live: tl.tensor


@triton.jit
def _span(gather, top, end, HEIGHT: tl.constexpr, PLAN: tl.constexpr):
    rows = top + tl.arange(0, HEIGHT)
    live = rows < end
    if gather is not None:
        index = tl.load(gather + rows, live, -1)
        rows, live = index // PLAN.top_k, index >= 0
    return _Span(top, end, rows.to(tl.int64), live)


@triton.jit
def _load_rows(matrix, span, column, BLOCK: tl.constexpr, WIDTH: tl.constexpr):
    if isinstance(matrix, tl.tensor):
        columns = tl.arange(0, BLOCK)[None, :]
        mask = span.live[:, None]
        if WIDTH % BLOCK != 0:
            mask &= column + columns < WIDTH
        values = tl.load(matrix + span.sources[:, None] * WIDTH + columns + column, mask, 0.0)
    else:
        values = tl.reshape(matrix.load(ragged_at(span.top, span.end, column)), (span.live.shape[0], BLOCK))
    return values


@triton.jit
def _load_weights(weights, work, k, PLAN: tl.constexpr):
    """[block_k, block_n] of one expert's matrix, zero beyond its edges."""
    N: tl.constexpr = PLAN.block_n
    K: tl.constexpr = PLAN.block_k
    if isinstance(weights, tl.tensor):
        lane = tl.arange(0, N)
        if PLAN.paired_columns:
            column = work.n * (N // 2) + lane % (N // 2)
            column, inside = column + lane // (N // 2) * PLAN.width, column < PLAN.width
        else:
            column = work.n * N + lane
            inside = column < PLAN.columns
        depth = tl.arange(0, K).to(tl.int64)
        pointers = weights + work.expert.to(tl.int64) * PLAN.b_strides[0]
        pointers += column.to(tl.int64)[None, :] * PLAN.b_strides[1] + depth[:, None] * PLAN.b_strides[2]
        pointers += tl.cast(k, tl.int64) * PLAN.b_strides[2]
        if PLAN.columns % N == 0 and PLAN.a_width % K == 0:
            values = tl.load(pointers)
        else:
            values = tl.load(pointers, inside[None, :] & (k + depth < PLAN.a_width)[:, None], 0.0)
    elif PLAN.paired_columns:
        values = tl.trans(tl.reshape(weights.load([work.expert, 0, work.n * (N // 2), k]), (N, K)))
    elif PLAN.b_transposed:
        values = tl.reshape(weights.load([work.expert, k, work.n * N]), (K, N))
    else:
        values = tl.trans(tl.reshape(weights.load([work.expert, work.n * N, k]), (N, K)))
    return values


@triton.jit
def _store(targets, result, value, patch, column, PLAN: tl.constexpr, HIDDEN: tl.constexpr):
    """The sink of these kernels is the row of the result that each row goes to."""
    if isinstance(result, tl.tensor):
        columns = (column + patch.columns)[None, :]
        if PLAN.kind == "weight_grad":
            result += patch.expert.to(tl.int64) * PLAN.out_strides[0]
            offsets = targets.to(tl.int64)[:, None] * PLAN.out_strides[1] + columns.to(tl.int64) * PLAN.out_strides[2]
        else:
            offsets = targets.to(tl.int64)[:, None] * (PLAN.hidden_width if HIDDEN else PLAN.width) + columns
        live = (patch.rows < patch.end) & (targets >= 0)
        whole_rows: tl.constexpr = HIDDEN and PLAN.interleaved and PLAN.kind == "activation_grad"
        inside = live[:, None] & (columns < (PLAN.hidden_width if whole_rows else PLAN.width))
        if PLAN.accumulate is None:
            tl.store(result + offsets, value, inside)
        elif PLAN.unset:
            tl.store(result + offsets, value * PLAN.accumulate, inside)
        else:  # one program adds to each element, so this repeats bit for bit; unlike a load, it never waits
            tl.atomic_add(result + offsets, value * PLAN.accumulate, inside, sem="relaxed")
    else:
        value = value.to(result.dtype)
        box = tl.reshape(tl.trans(value) if PLAN.out_transposed else value, result.block_shape)
        result.store(result_at(patch, column, PLAN), box)
    return targets


@triton.jit
def _load_saved(saved, patch, column, HALF: tl.constexpr, PLAN: tl.constexpr):
    saved += HALF * PLAN.width
    columns = (column + patch.columns)[None, :]
    inside = (patch.rows < patch.end)[:, None] & (columns < PLAN.width)
    return tl.load(saved + patch.rows.to(tl.int64)[:, None] * PLAN.hidden_width + columns, inside, 0.0)


@triton.jit
def _widen(saved, loaded, like, PLAN: tl.constexpr):
    return loaded.to(tl.float32)
