"""Attention on our Hopper kernels, as two custom ops."""

import math
from typing import Any

import torch
from torch import Tensor

from moe_layer.core.custom_ops import declare_role, kernel_op
from moe_layer.kernels.attention.plan import Heads


def attend(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float, sinks: Tensor | None, softcap: float | None
) -> Tensor:
    return _attention(query, key, value, starts, sinks, scale, softcap)[0]


@kernel_op("attention")
def _attention(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, sinks: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor]:
    from moe_layer.kernels.attention import run

    results = _empty_results(query, key, value)
    sinks = None if sinks is None else sinks.contiguous()
    run.forward(query, key, value, starts.int().contiguous(), sinks, scale, softcap, *results)
    return results


@kernel_op("attention_backward")
def _attention_backward(
    dout: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    lse: Tensor,
    starts: Tensor,
    scale: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    from moe_layer.kernels.attention import run

    gradients = _empty_gradients(dout, query, key, value, out, lse)
    run.backward(dout, query, key, value, out, lse.contiguous(), starts.int().contiguous(), scale, softcap, *gradients)
    return gradients


@_attention.register_fake
def _empty_results(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    shape = Heads.of(query, value).statistics_shape(query.shape[0], query.shape[2])
    lse = query.new_empty(shape, dtype=torch.float32)
    return _empty_by_token(query, value.shape[3]), lse


@_attention_backward.register_fake
def _empty_gradients(
    dout: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, lse: Tensor, *_: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    dq, dk, dv = (_empty_by_token(x, x.shape[3]) for x in (query, key, value))
    return dq, dk, dv, lse.new_empty(lse.shape)


def _empty_by_token(like: Tensor, width: int) -> Tensor:
    """With a token's heads side by side, as the projections around attention want them."""
    B, heads, S, _ = like.shape
    return like.new_empty_strided((B, heads, S, width), (S * heads * width, width, heads * width, 1))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, starts, sinks, *ctx.scalars = inputs
    ctx.save_for_backward(query, key, value, *output, starts, sinks)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, dout: Tensor, _: None) -> tuple[Tensor | None, ...]:
    query, key, value, out, lse, starts, sinks = ctx.saved_tensors
    dq, dk, dv, delta = _attention_backward(dout, query, key, value, out, lse, starts, *ctx.scalars)
    dsinks = None
    if ctx.needs_input_grad[4]:
        shares = torch.exp2(sinks.float().view(-1, 1, lse.shape[3]) * math.log2(math.e) - lse)
        dsinks = -(shares * delta).sum((0, 2)).flatten().to(sinks.dtype)
    return dq, dk, dv, None, dsinks, None, None


_attention.register_autograd(_backward, setup_context=_keep)
declare_role("attention", "moe_layer::attention")
