"""Cross-entropy and its gradient in one kernel, in place: each row of logits is read twice and written once."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.runtime.launch import cdiv, launch, next_power_of_2

_RUN = tl.constexpr(8)  # neighbouring logits that one thread loads at once


def cross_entropy_(logits: Tensor, labels: Tensor, ignore_index: int, gradient_scale: float | None) -> Tensor:
    """The twin of `loss.cross_entropy_`. Whatever lies between two rows of `logits` is scratch space."""
    rows, V = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    lanes = min(max(next_power_of_2(cdiv(V, _RUN.value)), 128), 2048)
    arguments = (logits, labels, losses, ignore_index, V, logits.stride(0), gradient_scale, lanes)
    launch(moe_cross_entropy, (rows,), logits.device, *arguments, num_warps=lanes // 128)
    return losses


def _describe(grid: tuple[int, ...], kernel: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    passes = 1 if arguments["SCALE"] is None else 3
    return {"name": kernel.name, "bytes": passes * grid[0] * arguments["V"] * arguments["logits"].element_size()}


@triton.jit(launch_metadata=_describe, do_not_specialize=["ignore_index"], do_not_specialize_on_alignment=["labels"])
def moe_cross_entropy(
    logits,
    labels,
    losses,
    ignore_index,
    V: tl.constexpr,
    STRIDE: tl.constexpr,
    SCALE: tl.constexpr,
    LANES: tl.constexpr,
):
    row = logits + tl.program_id(0).to(tl.int64) * STRIDE
    label = tl.load(labels + tl.program_id(0))
    valid = (label >= 0) & (label < V)
    ignored = label == ignore_index
    target = tl.load(row + label, mask=valid, other=0.0).to(tl.float32)

    peak, total = _peak_and_total(row, V, STRIDE, LANES)
    total = tl.where(valid, total, float("nan"))
    tl.store(losses + tl.program_id(0), tl.where(ignored, 0.0, peak - target + tl.log(total)))
    if SCALE is not None:
        tl.debug_barrier()  # every thread has read the target before one overwrites it
        scale = tl.where(ignored, 0.0, SCALE)
        _write_gradient(row, label.to(tl.int32), peak, tl.where(ignored, 0.0, SCALE / total), scale, V, STRIDE, LANES)


@triton.jit
def _exp(x):
    return tl.exp2(x * 1.4426950408889634)  # unlike tl.exp, it spends no instructions on subnormal results


@triton.jit
def _columns(block, LANES: tl.constexpr):
    return (tl.arange(0, LANES) + block * LANES)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]


@triton.jit
def _load(row, columns, V: tl.constexpr, STRIDE: tl.constexpr):
    # Masked by the aligned stride, so that the loads stay wide for an odd V.
    values = tl.load(row + columns, mask=columns < STRIDE).to(tl.float32)
    return tl.where(columns < V, values, -float("inf"))


@triton.jit
def _peak_and_total(row, V: tl.constexpr, STRIDE: tl.constexpr, LANES: tl.constexpr):
    """The largest logit, and Σ exp(logit − largest). Each lane keeps its own pair, so threads meet only at the end."""
    peaks = tl.full([LANES], -1e38, tl.float32)  # finite: -inf less -inf would be NaN
    totals = tl.zeros([LANES], tl.float32)
    for block in range((V - 1) // (LANES * _RUN) + 1):
        values = _load(row, _columns(block, LANES), V, STRIDE)
        higher = tl.maximum(peaks, tl.max(values, 1))
        totals = totals * _exp(peaks - higher) + tl.sum(_exp(values - higher[:, None]), 1)
        peaks = higher
    peak = tl.max(peaks)
    return peak, tl.sum(totals * _exp(peaks - peak))


@triton.jit
def _write_gradient(
    row, label, peak, exp_scale, label_scale, V: tl.constexpr, STRIDE: tl.constexpr, LANES: tl.constexpr
):
    LAST: tl.constexpr = (V - 1) // (LANES * _RUN)
    for step in range(LAST + 1):
        columns = _columns(LAST - step, LANES)  # backwards: the row's end is the likeliest to be in L2 still
        scaled = _exp(_load(row, columns, V, STRIDE) - peak) * exp_scale
        gradient = tl.where(columns == label, scaled - label_scale, scaled)
        tl.store(row + columns, gradient.to(row.dtype.element_ty), mask=columns < STRIDE)
