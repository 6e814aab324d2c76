"""An RMS norm's forward and backward, each in one pass. Tensors are [rows, W], and contiguous but for the gate."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.runtime.launch import cdiv, launch, next_power_of_2

_TILE = 4096  # numbers that a program holds at a time, unless one row has more
_PER_WARP = 512


def forward(x: Tensor, gain: Tensor | None, eps: float, y: Tensor) -> None:
    (block, height), options = _tile(x.shape[1])
    arguments = x, gain, y, len(x), eps, x.shape[1], block, height
    launch(moe_norm, (cdiv(len(x), height),), x.device, *arguments, **options)


def backward(
    dy: Tensor, x: Tensor, gate: Tensor | None, gain: Tensor | None, eps: float, group: int, results: list[Tensor]
) -> None:
    """Fills the gradients of `x` and of the gate, and partial sums of the gain's, a row for each program."""
    (dx, dgate, parts), (rows, width) = results, x.shape
    (block, height), options = _tile(group)
    gates = (None, None, 0) if gate is None else (gate, dgate, gate.stride(0))
    stages = 3 if block <= _TILE * (2 if gate is None else 1) else 1  # as shared memory allows
    arguments = dy, x, gain, dx, parts if parts.numel() else None, rows, eps, *gates, width, group, block, height
    launch(moe_norm_backward, (len(parts), width // group), x.device, *arguments, stages, **options)


def _tile(width: int) -> tuple[tuple[int, int], dict[str, Any]]:
    block = next_power_of_2(width)
    return (block, max(_TILE // block, 1)), {"num_warps": min(max(block, _TILE) // _PER_WARP, 16)}


@triton.jit
def _inverse_rms(values, eps, WIDTH: tl.constexpr):
    return tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)


@triton.jit(do_not_specialize=["rows"])
def moe_norm(x, gain, y, rows, eps, W: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < W)
    values = tl.load(x + row * W + column, inside, 0.0).to(tl.float32)
    gains = 1.0 if gain is None else tl.load(gain + column, column < W).to(tl.float32)
    tl.store(y + row * W + column, values * _inverse_rms(values, eps, W) * gains, inside)


@triton.jit(do_not_specialize=["rows"])
def moe_norm_backward(
    dy,
    x,
    gain,
    dx,
    parts,
    rows,
    eps,
    gate,
    dgate,
    GATE_STRIDE: tl.constexpr,
    W: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
    STAGES: tl.constexpr,
):
    lane = tl.arange(0, BLOCK)[None, :]
    column, in_group = tl.program_id(1) * GROUP + lane, lane < GROUP
    gains = 1.0 if gain is None else tl.load(gain + column, in_group, 0.0).to(tl.float32)
    total = tl.zeros((HEIGHT, BLOCK), tl.float32)
    for top in tl.range(tl.program_id(0) * HEIGHT, rows, tl.num_programs(0) * HEIGHT, num_stages=STAGES):
        row = (top + tl.arange(0, HEIGHT)[:, None]).to(tl.int64)
        at, inside = row * W + column, (row < rows) & in_group
        inputs, grads = tl.load(x + at, inside, 0.0).to(tl.float32), tl.load(dy + at, inside, 0.0).to(tl.float32)
        values = inputs
        if gate is not None:
            gates = tl.load(gate + row * GATE_STRIDE + column, inside, 0.0).to(tl.float32)
            sigmoid = tl.sigmoid(gates)
            values = inputs * gates * sigmoid
        inverse = _inverse_rms(values, eps, GROUP)
        along = tl.sum(grads * gains * values, 1, keep_dims=True) * inverse / GROUP
        normed = tl.where(inside, values * inverse, 0.0)
        total += grads * normed
        grads = (grads * gains - normed * along) * inverse
        if gate is not None:
            tl.store(dgate + at, grads * inputs * sigmoid * (1 + gates * (1 - sigmoid)), inside)
            grads *= gates * sigmoid
        tl.store(dx + at, grads, inside)
    if parts is not None:
        tl.store(parts + tl.program_id(0) * W + column, tl.sum(total, 0, keep_dims=True), in_group)
