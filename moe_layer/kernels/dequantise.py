"""Runs a GEMM on a weight in whatever form it is stored. `moe_layer.ops.packed` is the plain-torch twin.

Packed experts are dequantised a few at a time into scratch, which the 16-bit GEMMs then read. At training sizes a
weight serves many row tiles, so decoding it once costs less than decoding it in each tile's main loop.
"""

import functools
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core.formats import CODES_AT_A_TIME, NIBBLE_VALUES, experts_at_a_time, format_named
from moe_layer.core.types import PLAIN, Weight
from moe_layer.kernels.gemm import runner
from moe_layer.kernels.gemm.plan import Gemm, Tail
from moe_layer.kernels.gemm.schedule import Groups
from moe_layer.kernels.runtime.launch import cdiv, launch

_RUN = tl.constexpr(CODES_AT_A_TIME)  # what a thread stores at once: 16 bytes of a 16-bit dtype
_RUNS_A_PROGRAM = 1024


def run_on_weight(gemm: Gemm, weight: Weight, transposed: bool, run: Callable[[Gemm], None]) -> None:
    """`gemm.b` becomes `weight`, or its transpose for dgrad."""
    if weight.format == PLAIN:
        run(gemm._replace(b=weight.data.mT if transposed else weight.data))
        return
    E, outputs, inputs = weight.shape
    step = experts_at_a_time(E, outputs, inputs, gemm.a.itemsize)
    scratch = gemm.a.new_empty(step, outputs, inputs)
    for start in range(0, E, step):
        experts = slice(start, min(start + step, E))
        part, matrices = _of_experts(gemm, experts), scratch[: experts.stop - start]
        dequantise(weight, experts, part.groups, matrices)
        run(part._replace(b=matrices.mT if transposed else matrices))


def grouped_gemm(rows: Tensor, weight: Weight, transposed: bool, offsets: Tensor, out: Tensor, backend: str) -> None:
    """The plain GEMM, with no epilogue."""
    gemm = Gemm("grouped", "linear", Groups.filling(offsets, rows.shape[0]), rows, rows, out)
    run_on_weight(gemm, weight, transposed, functools.partial(runner.run, backend=backend))


def _of_experts(gemm: Gemm, experts: slice) -> Gemm:
    if experts.stop - experts.start == gemm.groups.count:
        return gemm  # whose groups may have their tile tables already
    bias, tail = gemm.extras.bias, gemm.tail
    return gemm._replace(
        groups=gemm.groups.of_experts(experts.start, experts.stop),
        extras=gemm.extras._replace(bias=None if bias is None else bias[experts]),
        tail=None if tail is None else Tail(tail.a, tail.b[experts]),
    )


def dequantise(weight: Weight, experts: slice, groups: Groups, out: Tensor) -> None:
    """Writes the matrices of `experts` to `out`, but for those that have no row in `groups`, which are theirs."""
    form, (count, outputs, inputs) = format_named(weight.format), out.shape
    parts = [None if part is None else part[experts] for part in (weight.data, weight.scales, weight.outer_scales)]
    sizes = outputs, inputs // CODES_AT_A_TIME, form.group // CODES_AT_A_TIME
    decoding = NIBBLE_VALUES.get(form.code), form.scale, form.outer
    grid = cdiv(outputs * inputs, _RUNS_A_PROGRAM * CODES_AT_A_TIME), count
    rows = groups.offsets, groups.first_row, groups.rows
    launch(moe_dequantise_weights, grid, out.device, *parts, out, *rows, *sizes, *decoding, _RUNS_A_PROGRAM)


@triton.jit(do_not_specialize=["low", "high"], do_not_specialize_on_alignment=["offsets"])
def moe_dequantise_weights(
    codes,
    scales,
    outer_scales,
    out,
    offsets,
    low,
    high,
    ROWS: tl.constexpr,
    RUNS_A_ROW: tl.constexpr,
    RUNS_A_GROUP: tl.constexpr,
    TABLE: tl.constexpr,
    SCALE: tl.constexpr,
    OUTER: tl.constexpr,
    COUNT: tl.constexpr,
):
    RUNS: tl.constexpr = ROWS * RUNS_A_ROW
    GROUPS: tl.constexpr = (RUNS_A_ROW + RUNS_A_GROUP - 1) // RUNS_A_GROUP
    expert = tl.program_id(1).to(tl.int64)
    if tl.maximum(tl.load(offsets + expert), low) < tl.minimum(tl.load(offsets + expert + 1), high):
        # Past the end, the last run is written again, so nothing needs a mask.
        run = tl.program_id(0) * COUNT + tl.arange(0, COUNT)[:, None]
        run = (run if RUNS % COUNT == 0 else tl.minimum(run, RUNS - 1)).to(tl.uint32)
        row, within = run // RUNS_A_ROW, tl.arange(0, _RUN)[None, :]
        whole_groups: tl.constexpr = RUNS_A_ROW % RUNS_A_GROUP == 0
        group = run // RUNS_A_GROUP if whole_groups else row * GROUPS + run % RUNS_A_ROW // RUNS_A_GROUP
        scale = _load_scales(scales, expert * (ROWS * GROUPS), group, SCALE)
        if OUTER is not None:
            outer = _load_scales(outer_scales, expert * ROWS, row, "float32")
            scale = scale * outer if OUTER == "multiplies" else tl.div_rn(scale, outer)
        if TABLE is None:
            values = _from_e4m3(tl.load(codes + expert * (RUNS * _RUN) + run * _RUN + within))
        else:
            # A word to a thread, as in the store. Wider loads would make the threads trade values in shared memory.
            word = tl.load(tl.max_contiguous(codes.to(tl.pointer_type(tl.int32)) + expert * RUNS + run, (1, 1)))
            values = _look_up((word >> 4 * within) & 15, TABLE)
        tl.store(out + expert * (RUNS * _RUN) + run * _RUN + within, values * scale)


@triton.jit
def _load_scales(scales, first, index, SCALE: tl.constexpr):
    if SCALE == "e8m0":  # an fp32's exponent; the least, 2⁻¹²⁷, is subnormal
        exponent = tl.load(scales + first + index).to(tl.int32)
        loaded = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
    elif SCALE == "e4m3":
        loaded = _from_e4m3(tl.load(scales + first + index))
    else:
        DTYPE: tl.constexpr = tl.float32 if SCALE == "float32" else tl.float16 if SCALE == "float16" else tl.bfloat16
        loaded = tl.load(scales.to(tl.pointer_type(DTYPE)) + first + index).to(tl.float32)
    return loaded


@triton.jit
def _from_e4m3(byte):
    """By its bits, since GPUs before Ada have no FP8 type. In an fp32's fields they read 2¹²⁰ times too small."""
    spread = (byte.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
    value = spread.to(tl.float32, bitcast=True) * 2.0**120
    return tl.where(tl.abs(value) == 480, float("nan"), value)


@triton.jit
def _look_up(nibbles, TABLE: tl.constexpr):
    """The table lies in shared memory, an entry to a bank."""
    entry = tl.arange(0, 16)
    table = tl.zeros((16,), tl.float32)
    for code in tl.static_range(16):
        table = tl.where(entry == code, TABLE[code], table)
    return tl.reshape(tl.gather(table, tl.reshape(nibbles, (nibbles.numel,)), 0), nibbles.shape)
