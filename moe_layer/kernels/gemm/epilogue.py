"""What becomes of a finished tile, for both families of kernels.

A family brings three functions: STORE(sink, result, value, patch, column, PLAN, HIDDEN), which returns the next
`sink`; and, for a subtile of what forward saved, REQUEST(saved, patch, column, HALF, PLAN) and
COLLECT(saved, request, like, PLAN), which gives fp32 laid out as `like` is. `sink` and `saved` are the family's own.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from moe_layer.kernels.gemm.activation import activate
from moe_layer.kernels.gemm.descriptors import ragged_at
from moe_layer.kernels.gemm.plan import PART_WIDTH
from moe_layer.kernels.quantise import BLOCK, scale_for


class Patch(NamedTuple):
    """The part of a tile that one group of warps holds."""

    expert: tl.tensor
    top: tl.tensor  # its first row
    end: tl.tensor  # rows from here on belong to others
    n: tl.tensor  # its column tile
    rows: tl.tensor
    columns: tl.tensor  # 0 to the width of a subtile
    scale: tl.tensor  # the rows' routing weights, as a column


class Results(NamedTuple):
    """Pointers or descriptors, and None for what is not stored."""

    out: Any
    gate: Any
    up: Any
    quantised: Any  # the activation, as 16-bit pairs of FP8 values


@triton.jit
def row_scales(rows, end, extras):
    if extras.scale is None:
        scales = 1.0
    else:
        scales = tl.load(extras.scale + tl.load(extras.pair_of_row + rows, rows < end, 0), rows < end, 0.0)[:, None]
    return scales


@triton.jit
def result_at(patch, column, PLAN: tl.constexpr):
    """Where a subtile lies in a result's descriptor."""
    if PLAN.kind != "weight_grad":
        coordinates = ragged_at(patch.top, patch.end, column)
    elif PLAN.out_transposed:
        coordinates = [patch.expert, column, patch.top]
    else:
        coordinates = [patch.expert, patch.top, column]
    return coordinates


@triton.jit
def to_subtiles(accumulator, PLAN: tl.constexpr):
    """Cuts a tile into column subtiles, to bound the registers in use. Gate subtiles come before up subtiles."""
    if PLAN.kind == "activate" and PLAN.interleaved:
        gate, up = tl.split(tl.reshape(accumulator, (accumulator.shape[0], accumulator.shape[1] // 2, 2)))
        subtiles = cut_columns(gate, PLAN.subtile) + cut_columns(up, PLAN.subtile)
    else:
        subtiles = cut_columns(accumulator, PLAN.subtile)
    return subtiles


@triton.jit
def cut_columns(values, WIDTH: tl.constexpr):
    if values.shape[1] == WIDTH:
        subtiles = (values,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(values, (values.shape[0], 2, values.shape[1] // 2)), (0, 2, 1)))
        subtiles = cut_columns(left, WIDTH) + cut_columns(right, WIDTH)
    return subtiles


@triton.jit
def finish(
    subtiles,
    patch,
    results,
    extras,
    sink,
    saved,
    PLAN: tl.constexpr,
    STORE: tl.constexpr,
    REQUEST: tl.constexpr,
    COLLECT: tl.constexpr,
):
    if PLAN.kind == "activate":
        sink = _activate(subtiles, patch, results, extras, sink, PLAN, STORE)
    elif PLAN.kind == "activation_grad":
        sink = _activation_grad(subtiles, patch, results, extras, sink, saved, PLAN, STORE, REQUEST, COLLECT)
    else:
        sink = _linear(subtiles, patch, results, extras, sink, PLAN, STORE)
    return sink


@triton.jit
def _linear(subtiles, patch, results, extras, sink, PLAN: tl.constexpr, STORE: tl.constexpr):
    for i in tl.static_range(len(subtiles)):
        column = patch.n * PLAN.block_n + i * PLAN.subtile
        value = subtiles[i]
        if extras.bias is not None:
            value += _bias(extras.bias + patch.expert * PLAN.width, column + patch.columns, 1, PLAN)
        if extras.scale is not None:
            value *= patch.scale
        if extras.earlier is not None:
            value += _earlier(extras.earlier, patch, column, PLAN)
        sink = STORE(sink, results.out, value, patch, column, PLAN, False)
    return sink


@triton.jit
def _earlier(total, patch, column, PLAN: tl.constexpr):
    rows, columns = patch.rows[:, None], column + patch.columns[None, :]
    total += patch.expert.to(tl.int64) * PLAN.out_strides[0]
    inside = (rows < patch.end) & (columns < PLAN.width)
    return tl.load(total + (rows * PLAN.out_strides[1] + columns * PLAN.out_strides[2]), inside, 0.0)


@triton.jit
def _activate(subtiles, patch, results, extras, sink, PLAN: tl.constexpr, STORE: tl.constexpr):
    COUNT: tl.constexpr = len(subtiles) // (1 + PLAN.gated)
    held = ()
    for i in tl.static_range(COUNT):
        column = (patch.n * COUNT + i) * PLAN.subtile
        gate, up = subtiles[i], subtiles[i + COUNT * PLAN.gated]
        if results.gate is not None:
            sink = STORE(sink, results.gate, gate, patch, column, PLAN, True)
        if results.up is not None:
            sink = STORE(sink, results.up, up, patch, column, PLAN, True)
        value, _, _ = _activation_of(gate, up, patch, column, extras, PLAN)
        if results.out is not None:
            sink = STORE(sink, results.out, value, patch, column, PLAN, False)
        if results.quantised is not None:
            held += (value,)  # type: ignore[assignment]
            if i % 2 == 1:
                sink = _store_quantised(
                    held[i - 1], value, patch, column - PLAN.subtile, results, extras, sink, PLAN, STORE
                )
    return sink


@triton.jit
def _activation_grad(
    subtiles,
    patch,
    results,
    extras,
    sink,
    saved,
    PLAN: tl.constexpr,
    STORE: tl.constexpr,
    REQUEST: tl.constexpr,
    COLLECT: tl.constexpr,
):
    left, scale_grad = patch.n * PLAN.block_n, patch.rows * 0.0
    if PLAN.loops_over_subtiles:  # a loop cannot index a tuple, so the subtiles move up in turn
        for i in range(len(subtiles)):
            column, grad, subtiles = left + i * PLAN.subtile, subtiles[0], subtiles[1:] + subtiles[-1:]
            gate, up = _collect_halves(saved, _request_halves(saved, patch, column, PLAN, REQUEST), grad, PLAN, COLLECT)
            sink, part = _subtile_grad(grad, gate, up, patch, column, results, extras, sink, PLAN, STORE)
            scale_grad += part
    else:
        requests = _request_halves(saved, patch, left, PLAN, REQUEST)
        for i in tl.static_range(len(subtiles)):
            column, grad = left + i * PLAN.subtile, subtiles[i]
            gate, up = _collect_halves(saved, requests, grad, PLAN, COLLECT)
            if i + 1 < len(subtiles):  # in flight while this subtile is worked on
                requests = _request_halves(saved, patch, column + PLAN.subtile, PLAN, REQUEST)
            sink, part = _subtile_grad(grad, gate, up, patch, column, results, extras, sink, PLAN, STORE)
            scale_grad += part
    if extras.scale_grad is not None:
        _store_parts(extras.scale_grad, scale_grad, patch, PLAN)
    return sink


@triton.jit
def _subtile_grad(grad, gate, up, patch, column, results, extras, sink, PLAN: tl.constexpr, STORE: tl.constexpr):
    """Returns the next sink, and these columns' part of the routing weights' gradient."""
    value, by_gate, by_up = _activation_of(gate, up, patch, column, extras, PLAN)
    if PLAN.pre_mul:
        part = tl.sum(grad * (by_gate * gate + by_up * up if PLAN.gated else by_gate * gate), 1)
    else:
        part = tl.sum(grad * value, 1)
        value *= patch.scale
    # With pre_mul a bias needs the gradient unscaled, so the caller scales it afterwards.
    if not PLAN.pre_mul or extras.bias is None:
        grad *= patch.scale

    if results.gate is not None:
        sink = _store_hidden_grad(grad * by_gate, grad * by_up, patch, column, results, sink, PLAN, STORE)
    if results.out is not None:
        sink = STORE(sink, results.out, value, patch, column, PLAN, False)
    return sink, part


@triton.jit
def _store_parts(parts, sums, patch, PLAN: tl.constexpr):
    """A tile fills the parts of all its columns: the first with its sums, and the others with zeros."""
    COUNT: tl.constexpr = max(PLAN.block_n // PART_WIDTH, 1)
    for i in tl.static_range(COUNT):
        part = patch.n * COUNT + i
        inside = patch.rows < tl.where(part < PLAN.scale_parts, patch.end, 0)
        tl.store(parts + patch.rows.to(tl.int64) * PLAN.scale_parts + part, sums if i == 0 else 0.0, inside)


@triton.jit
def _request_halves(saved, patch, column, PLAN: tl.constexpr, REQUEST: tl.constexpr):
    gate = REQUEST(saved, patch, column, 0, PLAN)
    return gate, REQUEST(saved, patch, column, 1, PLAN) if PLAN.gated else gate


@triton.jit
def _collect_halves(saved, requests, like, PLAN: tl.constexpr, COLLECT: tl.constexpr):
    gate = COLLECT(saved, requests[0], like, PLAN)
    return gate, COLLECT(saved, requests[1], like, PLAN) if PLAN.gated else gate


@triton.jit
def _store_hidden_grad(gate, up, patch, column, results, sink, PLAN: tl.constexpr, STORE: tl.constexpr):
    if PLAN.interleaved:
        left, right = cut_columns(tl.reshape(tl.join(gate, up), (gate.shape[0], 2 * gate.shape[1])), PLAN.subtile)
        sink = STORE(sink, results.gate, left, patch, 2 * column, PLAN, True)
        sink = STORE(sink, results.gate, right, patch, 2 * column + PLAN.subtile, PLAN, True)
    else:
        sink = STORE(sink, results.gate, gate, patch, column, PLAN, True)
        if PLAN.gated:
            sink = STORE(sink, results.up, up, patch, column, PLAN, True)
    return sink


@triton.jit
def _store_quantised(left, right, patch, column, results, extras, sink, PLAN: tl.constexpr, STORE: tl.constexpr):
    """Two subtiles from `column` on, as one block of FP8. Columns past the last hold zeros."""
    scale, inverse = scale_for(tl.max(tl.maximum(tl.abs(left), tl.abs(right)), 1))
    pair = tl.join((left * inverse[:, None]).to(tl.float8e4nv), (right * inverse[:, None]).to(tl.float8e4nv))
    block = tl.reshape(tl.permute(pair, (0, 2, 1)), (left.shape[0], BLOCK))
    sink = STORE(sink, results.quantised, block, patch, column // 2, PLAN, False)
    ACROSS: tl.constexpr = (PLAN.width + BLOCK - 1) // BLOCK
    scales = extras.quantised_scales + patch.rows.to(tl.int64) * ACROSS + column // BLOCK
    tl.store(scales, scale, patch.rows < tl.where(column < PLAN.width, patch.end, 0))
    return sink


@triton.jit
def _activation_of(gate, up, patch, column, extras, PLAN: tl.constexpr):
    """From the bare GEMM, which is what backward keeps: with pre_mul, that works even where the scale is 0."""
    if PLAN.pre_mul:
        gate, up = gate * patch.scale, up * patch.scale
    if extras.bias is not None:
        bias = extras.bias + patch.expert * PLAN.width * (1 + PLAN.gated)
        gate += _bias(bias, column + patch.columns, 1 + PLAN.interleaved, PLAN)
        if PLAN.gated:
            up += _bias(
                bias + (1 if PLAN.interleaved else PLAN.width), column + patch.columns, 1 + PLAN.interleaved, PLAN
            )
    return activate(gate, up, PLAN)


@triton.jit
def _bias(bias, columns, STRIDE: tl.constexpr, PLAN: tl.constexpr):
    return tl.load(bias + columns * STRIDE, columns < PLAN.width, 0.0).to(tl.float32)[None, :]
