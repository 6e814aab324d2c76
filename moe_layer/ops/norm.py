"""RMS norms with a backward of one pass. The forward may be somebody else's, so that the compiler can fuse it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.core.custom_ops import kernel_op
from moe_layer.core.precision import accumulation_dtype

_PROGRAMS = 512  # of the backward kernel, each of which leaves a part of the gain's gradient


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    """gain · x / √(mean(x²) + eps) along the last axis, rounded once."""
    return _Normed.apply(None, x, None, gain, eps, x.shape[-1])


def with_norm_backward(
    y: Tensor, x: Tensor, gate: Tensor | None, gain: Tensor | None, eps: float, group: int | None = None
) -> Tensor:
    """`y`, which is such a norm of x · silu(gate) over each `group` of columns, as a function of these alone."""
    return _Normed.apply(y.detach(), x, gate, gain, eps, group or x.shape[-1])


class _Normed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, y: Tensor | None, x: Tensor, gate: Tensor | None, gain: Tensor | None, eps: float, group: int
    ) -> Tensor:
        ctx.save_for_backward(x, gate, gain)
        ctx.settings = eps, group, gain is not None and gain.requires_grad
        return _forward(x, gain, eps) if y is None else y.clone()  # the compiler drops the copy

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, gate, gain), trains_gain = ctx.saved_tensors, ctx.settings[-1]
        rows = _rows(dy.to(x.dtype)).contiguous(), _rows(x).contiguous(), None if gate is None else _rows(gate)
        dx, dgate, parts = _backward(*rows, gain, *ctx.settings)
        dgain = parts.sum(0).to(gain.dtype) if trains_gain else None
        return None, dx.view(x.shape), None if gate is None else dgate.view(x.shape), dgain, None, None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _uses_kernels(x: Tensor) -> bool:
    return resolve_backend("auto", x.device, x.dtype) != "torch"


def _forward(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    if not _uses_kernels(x):
        normed = F.rms_norm(x.to(accumulation_dtype(x.dtype)), x.shape[-1:], None, eps)
        return (normed if gain is None else normed * gain).to(x.dtype)
    from moe_layer.kernels import norm  # imports Triton

    norm.forward(_rows(x).contiguous(), gain, eps, y := x.new_empty(x.shape))
    return y


@kernel_op("norm_backward")
def _backward(
    dy: Tensor, x: Tensor, gate: Tensor | None, gain: Tensor | None, eps: float, group: int, trains_gain: bool
) -> list[Tensor]:
    dx, dgate, parts = results = _empty_results(dy, x, gate, gain, eps, group, trains_gain)
    if _uses_kernels(x):
        from moe_layer.kernels import norm  # imports Triton

        gate = gate if gate is None or gate.stride(1) == 1 else gate.contiguous()
        norm.backward(dy, x, gate, gain, eps, group, results)
        return results

    def mean(values: Tensor) -> Tensor:
        return values.unflatten(1, (-1, group)).mean(2).repeat_interleave(group, 1)

    dy, x, gate = (None if each is None else each.to(parts.dtype) for each in (dy, x, gate))  # type: ignore[assignment]
    opening = 1 if gate is None else F.silu(gate)
    inverse = (mean((x * opening).square()) + eps).rsqrt()
    normed, grad = x * opening * inverse, dy if gain is None else dy * gain
    grad = (grad - normed * mean(grad * normed)) * inverse
    dx.copy_(grad * opening)
    if gate is not None:
        dgate.copy_(torch.ops.aten.silu_backward(grad * x, gate))
    if trains_gain:
        parts.zero_()[0] = (dy * normed).sum(0)
    return results


@_backward.register_fake
def _empty_results(
    dy: Tensor, x: Tensor, gate: Tensor | None, gain: Tensor | None, eps: float, group: int, trains_gain: bool
) -> list[Tensor]:
    width = x.shape[1]
    parts = x.new_empty(max(_PROGRAMS * group // width, 1), width * trains_gain, dtype=accumulation_dtype(x.dtype))
    return [torch.empty_like(x), x.new_empty(0) if gate is None else gate.new_empty(x.shape), parts]
