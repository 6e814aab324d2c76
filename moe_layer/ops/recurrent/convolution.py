"""The short convolution that precedes a recurrence, or stands in for attention."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.core.checks import require

_MOST_TAPS = 4  # of the kernel


def causal_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, position_ids: Tensor, *, silu: bool = False, backend: str = "auto"
) -> Tensor:
    """Each channel on its own, with zeros before a document's start. In the shape and dtype of `x`.

    Args:
        x: [B, S, channels].
        weight: [channels, taps]. The last tap is the token's own.
        bias: [channels].
        position_ids: [B, S], counting from 0 in each document of each sequence.
    """
    require(x.ndim == 3, "x", "of shape [batch, sequence, channels]", x.shape)
    require(weight.ndim == 2 and len(weight) == x.shape[2], "weight", "of shape [channels, taps]", weight.shape)
    require(bias is None or bias.shape == x.shape[2:], "bias", "of shape [channels]", getattr(bias, "shape", None))
    require(position_ids.shape == x.shape[:2], "position_ids", "of shape [batch, sequence]", position_ids.shape)
    if weight.shape[1] <= _MOST_TAPS and resolve_backend(backend, x.device, x.dtype) != "torch":
        return _convolution(_by_token(x), weight, bias, position_ids.int(), silu)
    wide, taps = x.to(torch.promote_types(x.dtype, torch.float32)), weight.shape[1]
    padded, out = F.pad(wide, (0, 0, taps - 1, 0)), wide * weight[:, -1]
    for tap in range(taps - 1):
        earlier = padded[:, tap : tap + x.shape[1]].where(position_ids[..., None] >= taps - 1 - tap, 0)
        out = out + earlier * weight[:, tap]
    out = out if bias is None else out + bias
    return (F.silu(out) if silu else out).to(x.dtype)


def _by_token(x: Tensor) -> Tensor:
    """Asked for outside the op, this layout costs a compiled layer no pass of its own."""
    return x if x.stride(2) == 1 else x.contiguous()


@torch.library.custom_op("moe_layer::causal_convolution", mutates_args=())
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, position_ids: Tensor, silu: bool) -> Tensor:
    from moe_layer.kernels.recurrent import convolution

    return convolution.forward(x, weight, bias, position_ids, silu)


@torch.library.custom_op("moe_layer::causal_convolution_backward", mutates_args=())
def _convolution_backward(
    dout: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, position_ids: Tensor, silu: bool
) -> tuple[Tensor, Tensor, Tensor]:
    from moe_layer.kernels.recurrent import convolution

    return convolution.backward(dout, x, weight, bias, position_ids, silu)


@_convolution_backward.register_fake
def _(dout: Tensor, x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    dweight = weight.new_empty(weight.shape, dtype=torch.float32)
    return x.new_empty(x.shape), dweight, dweight.new_empty(len(weight))


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.silu = inputs[4]


def _derivative(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, position_ids = ctx.saved_tensors
    dx, dweight, dbias = _convolution_backward(_by_token(dout), x, weight, bias, position_ids, ctx.silu)
    return dx, dweight.to(weight.dtype), None if bias is None else dbias.to(bias.dtype), None, None


_convolution.register_fake(lambda x, *_: x.new_empty(x.shape))
_convolution.register_autograd(_derivative, setup_context=_keep_inputs)
