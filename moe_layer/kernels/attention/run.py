"""Launching the attention kernels. Tensors are [B, heads, S, D], with any strides."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_layer.kernels.attention import wide
from moe_layer.kernels.attention.forward import forward_kernel
from moe_layer.kernels.attention.key_order import longest_first, span_ends
from moe_layer.kernels.attention.key_value_grad import key_value_grad_kernel
from moe_layer.kernels.attention.plan import KEY_ROWS, QUERY_ROWS, SUBTILE, WIDEST_RESULT, Heads, Plan, plan_for
from moe_layer.kernels.attention.query_grad import query_grad_kernel
from moe_layer.kernels.gemm.hopper.gluon import Descriptor, gl
from moe_layer.kernels.runtime.launch import gpu_of, launch


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    """Fills `out`, and `lse` with the logarithm to base 2 of each softmax's denominator."""
    query, key, value = map(_suited_to_tma, (query, key, value))
    for values, results in zip(value.split(WIDEST_RESULT, 3), out.split(WIDEST_RESULT, 3), strict=True):
        plan = plan_for("attention", Heads.of(query, values), softcap)
        operands = *_query_tile_operands(query, key, values, plan), _packs(results, QUERY_ROWS // 2, SUBTILE, plan)
        arguments = *operands, lse, starts, sinks, starts.new_zeros(1), scale
        _launch(forward_kernel, lse.numel() // QUERY_ROWS, arguments, starts, plan)


def backward(
    dout: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    starts: Tensor,
    scale: float,
    softcap: float | None,
    dq: Tensor,
    dk: Tensor,
    dv: Tensor,
    delta: Tensor,
) -> None:
    """Fills the three gradients, and `delta` with the dot products of `out` and `dout`, in the order of `lse`."""
    heads = Heads.of(query, value)
    if max(heads.width, heads.value_width) > WIDEST_RESULT:
        wide.backward(dout, query, key, value, out, lse, starts, scale, softcap, dq, dk, dv, delta)
        return
    counters = starts.new_zeros(2, 4)  # each on 16 bytes
    query, key, value, dout = map(_suited_to_tma, (query, key, value, dout))

    plan = plan_for("attention_dq", heads, softcap)
    gradients = _packs(dout, QUERY_ROWS // 2, plan.value_width, plan), _packs(dq, QUERY_ROWS // 2, SUBTILE, plan)
    operands = *_query_tile_operands(query, key, value, plan), *gradients, out.transpose(1, 2).contiguous()
    arguments = *operands, lse, delta, starts, counters[0], scale
    _launch(query_grad_kernel, lse.numel() // QUERY_ROWS, arguments, starts, plan)

    plan, ends = plan_for("attention_dkv", heads, softcap), span_ends(starts)
    order = longest_first(ends, heads.keys)
    arguments = (
        _packs(query, plan.block, plan.width, plan),
        _tokens(key, KEY_ROWS, plan.width),
        _tokens(value, KEY_ROWS, plan.value_width),
        _packs(dout, plan.block, plan.value_width, plan),
        *(Descriptor(each, [each.numel()], [1], [plan.block], _layout(0, 32, 1)) for each in (lse, delta)),
        *(_tokens(each, KEY_ROWS, SUBTILE) for each in (dk, dv)),
        ends,
        order,
        counters[1],
        scale,
    )
    _launch(key_value_grad_kernel, len(order), arguments, starts, plan)


def _launch(kernel: Any, tiles: int, arguments: tuple[Any, ...], starts: Tensor, plan: Plan) -> None:
    programs = min(tiles, gpu_of(starts.device).sms)
    launch(kernel, (programs,), starts.device, *arguments, *starts.shape, plan, num_warps=4, maxnreg=168)


def _query_tile_operands(query: Tensor, key: Tensor, value: Tensor, plan: Plan) -> tuple[Any, ...]:
    streamed = _tokens(key, plan.block, plan.width), _tokens(value, plan.block, plan.value_width)
    return _packs(query, QUERY_ROWS // 2, plan.width, plan), *streamed


def _suited_to_tma(x: Tensor) -> Tensor:
    """A copy, unless each head's row is contiguous and starts on 16 bytes."""
    outer = (stride for size, stride in zip(x.shape[:3], x.stride(), strict=False) if size > 1)
    suits = x.stride(3) == 1 and x.data_ptr() % 16 == 0 and all(stride > 0 and stride % 8 == 0 for stride in outer)
    return x if suits else x.clone(memory_format=torch.contiguous_format)


def _packs(x: Tensor, rows: int, columns: int, plan: Plan) -> Any:
    return _tokens(x, rows // plan.pack, columns, plan.pack)


def _tokens(x: Tensor, tokens: int, columns: int, heads: int = 1) -> Any:
    """As [B, S, heads, D]. An axis of length 1 may have any stride, which TMA would check."""
    shape = [x.shape[axis] for axis in (0, 2, 1, 3)]
    strides = [x.stride(axis) if x.shape[axis] > 1 else x.shape[3] for axis in (0, 2, 1)]
    return Descriptor(x, shape, [*strides, 1], [1, tokens, heads, columns], _layout(128, 16, 4))


@functools.cache
def _layout(swizzle: int, bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=swizzle, element_bitwidth=bits, rank=rank)
