"""Router logits: the operands keep their precision, and the result is never rounded below fp32."""

from typing import Any

import torch
from torch import Tensor

from moe_layer.core.precision import accumulation_dtype, compute_dtype, is_autocast


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = compute_dtype(x) if is_autocast(x) else torch.promote_types(x.dtype, weight.dtype)
    x, weight, wide = x.to(dtype), weight.to(dtype), accumulation_dtype(dtype)
    with torch.autocast(x.device.type, enabled=False):
        if x.is_cuda and dtype != wide:
            logits = _WideProduct.apply(x, weight)
        else:
            logits = x.to(wide) @ weight.to(wide).T
    return logits if bias is None else logits + bias.to(wide)


class _WideProduct(torch.autograd.Function):
    """x · weightᵀ on tensor cores with an fp32 result, for which torch has no derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        return grad @ weight if ctx.needs_input_grad[0] else None, grad.T @ x if ctx.needs_input_grad[1] else None
