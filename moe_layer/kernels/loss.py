"""Cross-entropy and its gradient in one kernel, in place: each row of logits is read twice and written once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core.types import LogitTransform
from moe_layer.kernels.runtime.launch import cdiv, launch, next_power_of_2

_RUN = tl.constexpr(8)  # neighbouring logits that one thread loads at once
_SCALED_BLOCK = 2048
_LOWEST = tl.constexpr(-1e38)  # finite, because -inf less -inf would be NaN


def cross_entropy_(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    gradient_scale: float | None,
    transform: LogitTransform = LogitTransform(),  # noqa: B008  (immutable)
    with_stats: bool = False,
    upstream: Tensor | None = None,
) -> Tensor:
    """The twin of `ops.head.cross_entropy_`. Whatever lies between two rows of `logits` is scratch space."""
    rows, V = logits.shape
    values = logits.new_empty(rows, 4 if with_stats else 1, dtype=torch.float32)
    lanes = min(max(next_power_of_2(cdiv(V, _RUN.value)), 128), 2048)
    scale, softcap, temperature = transform
    inner, outer = (scale / temperature, None) if softcap is None else (scale / softcap, softcap / temperature)
    constants = (V, logits.stride(0), gradient_scale, inner, outer, with_stats, lanes)
    arguments = (logits, labels, upstream, values, ignore_index, *constants)
    launch(moe_cross_entropy, (rows,), logits.device, *arguments, num_warps=lanes // 128)
    return values


def _describe(grid: tuple[int, ...], kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    passes = 1 + arguments["STATS"] if arguments["SCALE"] is None else 3
    return {"name": kernel.name, "bytes": passes * grid[0] * arguments["V"] * arguments["logits"].element_size()}


@triton.jit(launch_metadata=_describe, do_not_specialize=["ignore_index"], do_not_specialize_on_alignment=["labels"])
def moe_cross_entropy(
    logits,
    labels,
    upstream,
    values,
    ignore_index,
    V: tl.constexpr,
    STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    INNER: tl.constexpr,
    OUTER: tl.constexpr,
    STATS: tl.constexpr,
    LANES: tl.constexpr,
):
    """A stored x stands for the logit OUTER · tanh(INNER · x), or for INNER · x if OUTER is None."""
    row = logits + tl.program_id(0).to(tl.int64) * STRIDE
    values += tl.program_id(0) * (4 if STATS else 1)
    label = tl.load(labels + tl.program_id(0))
    valid = (label >= 0) & (label < V)
    ignored = label == ignore_index
    target = _transformed(tl.load(row + label, mask=valid, other=0.0), INNER, OUTER)

    peak, total = _peak_and_total(row, V, STRIDE, INNER, OUTER, LANES)
    total = tl.where(valid, total, float("nan"))
    log_total = tl.log(total)
    tl.store(values, tl.where(ignored, 0.0, peak - target + log_total))
    if SCALE is not None or STATS:
        tl.debug_barrier()  # every thread has read the target before one overwrites it
        # The gradient of a logit z is exp(z - peak) · (by_exp + by_shift · (z - peak)), less by_label at the label.
        by_label, by_shift = tl.where(ignored, 0.0, 1.0 if SCALE is None else SCALE), 0.0
        by_exp = by_label / total
        if upstream is not None:
            upstream += tl.program_id(0) * 3
            by_shift = tl.where(ignored, 0.0, -by_exp * tl.load(upstream + 1))
            by_label *= tl.load(upstream)
            by_exp = by_label / total + by_shift * (tl.load(upstream + 2) - log_total)
        by_exp = tl.where(ignored, 0.0, by_exp)

        weighted, summed = tl.zeros([LANES], tl.float32), tl.zeros([LANES], tl.float32)
        first_peak = tl.full([LANES], V, tl.int32)
        LAST: tl.constexpr = (V - 1) // (LANES * _RUN)
        for step in range(LAST + 1):
            columns = _columns(LAST - step, LANES)  # backwards: the row's end is the likeliest to be in L2 still
            z = _load(row, columns, V, STRIDE, INNER, OUTER)
            exponential = _exp(z - peak)
            shifted = tl.maximum(z - peak, _LOWEST)
            if STATS:
                weighted += tl.sum(exponential * shifted, 1)
                summed += tl.sum(tl.where(columns < V, z, 0.0), 1)
                first_peak = tl.minimum(first_peak, tl.min(tl.where(z == peak, columns, V), 1))
            if SCALE is not None:
                gradient = exponential * by_exp
                if upstream is not None:
                    gradient += exponential * shifted * by_shift
                gradient = tl.where(columns == label.to(tl.int32), gradient - by_label, gradient)
                if OUTER is not None:
                    gradient *= tl.where(columns < V, INNER * (OUTER - z * z / OUTER), 0.0)
                elif INNER != 1:
                    gradient *= INNER
                tl.store(row + columns, gradient.to(row.dtype.element_ty), mask=columns < STRIDE)
        if STATS:
            tl.store(values + 1, tl.where(ignored, 0.0, log_total - tl.sum(weighted) / total))
            tl.store(values + 2, tl.where(ignored, 0.0, (tl.min(first_peak) == label).to(tl.float32)))
            tl.store(values + 3, tl.where(ignored, 0.0, tl.sum(summed) / V))


@triton.jit
def _exp(x):
    return tl.exp2(x * 1.4426950408889634)  # unlike tl.exp, it spends no instructions on subnormal results


@triton.jit
def _columns(block, LANES: tl.constexpr):
    return (tl.arange(0, LANES) + block * LANES)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]


@triton.jit
def _transformed(x, INNER: tl.constexpr, OUTER: tl.constexpr):
    x = x.to(tl.float32)
    if OUTER is not None:
        x = OUTER - 2 * OUTER / (1 + _exp(x * (2 * INNER)))
    elif INNER != 1:
        x *= INNER
    return x


@triton.jit
def _load(row, columns, V: tl.constexpr, STRIDE: tl.constexpr, INNER: tl.constexpr, OUTER: tl.constexpr):
    # Masked by the aligned stride, so that the loads stay wide for an odd V.
    values = _transformed(tl.load(row + columns, mask=columns < STRIDE), INNER, OUTER)
    return tl.where(columns < V, values, -float("inf"))


@triton.jit
def _peak_and_total(
    row, V: tl.constexpr, STRIDE: tl.constexpr, INNER: tl.constexpr, OUTER: tl.constexpr, LANES: tl.constexpr
):
    """The largest logit, and Σ exp(logit − largest). Each lane keeps its own pair, so threads meet only at the end."""
    peaks = tl.full([LANES], _LOWEST, tl.float32)
    totals = tl.zeros([LANES], tl.float32)
    for block in range((V - 1) // (LANES * _RUN) + 1):
        values = _load(row, _columns(block, LANES), V, STRIDE, INNER, OUTER)
        higher = tl.maximum(peaks, tl.max(values, 1))
        totals = totals * _exp(peaks - higher) + tl.sum(_exp(values - higher[:, None]), 1)
        peaks = higher
    peak = tl.max(peaks)
    return peak, tl.sum(totals * _exp(peaks - peak))


def scale_into(out: Tensor, values: Tensor, scale: Tensor) -> None:
    """out = values · scale, for one number on the device. torch's kernel for mixed dtypes takes twice as long."""
    count = values.numel()
    launch(moe_scale, (cdiv(count, _SCALED_BLOCK),), out.device, out, values, scale, count, _SCALED_BLOCK)


@triton.jit
def moe_scale(out, values, scale, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(values + at, at < count) * tl.load(scale), at < count)
