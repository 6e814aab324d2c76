"""A causal depthwise convolution of up to four taps, which sees nothing before a document's start.

A program walks a run of tokens and keeps the last three in registers, so each value is read once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.recurrent.recurrence import evenly_strided
from moe_layer.kernels.recurrent.tiles import TILES
from moe_layer.kernels.runtime.launch import cdiv, gpu_of, launch

_RUN, _RUN_BACK = 64, 128  # tokens of a program; in backward each also leaves a partial sum of the weight's gradient


@triton.jit
def _tap(weight, channels, exists, BACK: tl.constexpr, TAPS: tl.constexpr):
    """The weight of the token `BACK` places before."""
    tap = tl.zeros(channels.shape, tl.float32)
    if BACK < TAPS:
        tap += tl.load(weight + channels * TAPS + (TAPS - 1 - BACK), mask=exists, other=0.0)
    return tap


@triton.jit
def _taps(weight, bias, channels, exists, TAPS: tl.constexpr):
    offset = tl.zeros(channels.shape, tl.float32)
    if bias is not None:
        offset += tl.load(bias + channels, mask=exists, other=0.0)
    w0, w1 = _tap(weight, channels, exists, 0, TAPS), _tap(weight, channels, exists, 1, TAPS)
    return offset, w0, w1, _tap(weight, channels, exists, 2, TAPS), _tap(weight, channels, exists, 3, TAPS)


@triton.jit
def _token(x, token, tokens, stride, channels, C: tl.constexpr):
    """Zeros for one that does not exist."""
    mask = channels < tl.where((token >= 0) & (token < tokens), C, 0)
    return tl.load(x + token.to(tl.int64) * stride + channels, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _three_before(x, token, tokens, stride, channels, C: tl.constexpr):
    x1, x2 = _token(x, token - 1, tokens, stride, channels, C), _token(x, token - 2, tokens, stride, channels, C)
    return x1, x2, _token(x, token - 3, tokens, stride, channels, C)


@triton.jit(do_not_specialize=["tokens"])
def moe_convolution(
    x,
    weight,
    bias,
    position_ids,
    out,
    tokens,
    stride,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
    first, channels = tl.program_id(0) // BLOCKS * RUN, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    exists = channels < C
    offset, w0, w1, w2, w3 = _taps(weight, bias, channels, exists, TAPS)
    x1, x2, x3 = _three_before(x, first, tokens, stride, channels, C)
    for step in tl.range(tl.minimum(RUN, tokens - first), num_stages=STAGES):
        token = first + step
        position = tl.load(position_ids + token)
        x0 = _token(x, token, tokens, stride, channels, C)
        x1, x2, x3 = tl.where(position > 0, x1, 0.0), tl.where(position > 1, x2, 0.0), tl.where(position > 2, x3, 0.0)
        y = offset + w3 * x3 + w2 * x2 + w1 * x1 + w0 * x0
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(out + token.to(tl.int64) * C + channels, y.to(out.dtype.element_ty), mask=exists)
        x1, x2, x3 = x0, x1, x2


@triton.jit(do_not_specialize=["tokens"])
def moe_convolution_back(
    x,
    weight,
    bias,
    position_ids,
    dout,
    dx,
    sums,
    tokens,
    stride,
    C: tl.constexpr,
    TAPS: tl.constexpr,
    SILU: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """`sums` is [runs, 5, C]: the gradients of the four taps, the earliest token's first, and of the bias."""
    BLOCKS: tl.constexpr = (C + BLOCK - 1) // BLOCK
    run, channels = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    first, exists = run * RUN, channels < C
    offset, w0, w1, w2, w3 = _taps(weight, bias, channels, exists, TAPS)
    x1, x2, x3 = _three_before(x, first, tokens, stride, channels, C)
    zeros = tl.zeros((BLOCK,), tl.float32)
    dx1, dx2, dx3, dw0, dw1, dw2, dw3, doffset = zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros
    for step in tl.range(tl.minimum(RUN, tokens - first) + 3, num_stages=STAGES):  # a token reaches three more
        token = first + step
        position = tl.load(position_ids + token, mask=token < tokens, other=0)
        x0 = _token(x, token, tokens, stride, channels, C)
        dy = _token(dout, token, tokens, C, channels, C)
        x1, x2, x3 = tl.where(position > 0, x1, 0.0), tl.where(position > 1, x2, 0.0), tl.where(position > 2, x3, 0.0)
        if SILU:
            y = offset + w3 * x3 + w2 * x2 + w1 * x1 + w0 * x0
            gate = tl.sigmoid(y)
            dy *= gate * (1 + y * (1 - gate))
        finished = tl.where(position > 2, dx3 + w3 * dy, dx3).to(dx.dtype.element_ty)
        tl.store(dx + (token - 3).to(tl.int64) * C + channels, finished, mask=channels < tl.where(step >= 3, C, 0))
        dx1, dx2, dx3 = w0 * dy, tl.where(position > 0, dx1 + w1 * dy, dx1), tl.where(position > 1, dx2 + w2 * dy, dx2)
        dy = tl.where(step < RUN, dy, 0.0)
        dw0, dw1, dw2, dw3, doffset = dw0 + dy * x0, dw1 + dy * x1, dw2 + dy * x2, dw3 + dy * x3, doffset + dy
        x1, x2, x3 = x0, x1, x2
    places = sums + run.to(tl.int64) * (5 * C) + channels
    tl.store(places, dw3, mask=exists)
    tl.store(places + C, dw2, mask=exists)
    tl.store(places + 2 * C, dw1, mask=exists)
    tl.store(places + 3 * C, dw0, mask=exists)
    tl.store(places + 4 * C, doffset, mask=exists)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, position_ids: Tensor, silu: bool) -> Tensor:
    out = x.new_empty(x.shape)
    _launch("convolution", moe_convolution, _RUN, x, weight, bias, position_ids, silu, out)
    return out


def backward(
    dout: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, position_ids: Tensor, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the weight and of the bias, the last two in fp32."""
    channels, taps = weight.shape
    dx = x.new_empty(x.shape)
    sums = x.new_empty(cdiv(position_ids.numel(), _RUN_BACK), 5, channels, dtype=torch.float32)
    tensors = dout.contiguous(), dx, sums
    _launch("convolution_back", moe_convolution_back, _RUN_BACK, x, weight, bias, position_ids, silu, *tensors)
    return dx, sums[:, 4 - taps : 4].sum(0).T.contiguous(), sums[:, 4].sum(0)


def _launch(
    name: str,
    kernel: triton.JITFunction,
    run: int,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    position_ids: Tensor,
    silu: bool,
    *tensors: Tensor,
) -> None:
    x, tile, tokens, (channels, taps) = evenly_strided(x), TILES[name], position_ids.numel(), weight.shape
    inputs = x, weight.contiguous(), None if bias is None else bias.contiguous(), position_ids.contiguous()
    constants = channels, taps, silu, run, tile.block, tile.stages
    grid = (cdiv(tokens, run) * cdiv(channels, tile.block),)
    launch(kernel, grid, x.device, *inputs, *tensors, tokens, x.stride(1), *constants, **tile.options(gpu_of(x.device)))
