"""Router logits: the operands keep their precision, and the result is never rounded below fp32."""

from typing import Any

import torch
from torch import Tensor

from moe_layer.core.precision import accumulation_dtype, compute_dtype, is_autocast


def router_logits(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if x.is_cuda and (x.dtype, weight.dtype) == (torch.bfloat16, torch.float32) and not is_autocast(x):
        logits = _WideProduct.apply(x, weight)
        return logits if bias is None else logits + bias.float()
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
        if weight.dtype == x.dtype:
            return torch.mm(x, weight.T, out_dtype=torch.float32)
        return torch.mm(x, bf16_terms(weight).flatten(0, 1).T, out_dtype=torch.float32).unflatten(1, (3, -1)).sum(1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(x.dtype)
        grad_x = grad @ weight.to(x.dtype) if ctx.needs_input_grad[0] else None
        return grad_x, (grad.T @ x).to(weight.dtype) if ctx.needs_input_grad[1] else None


def bf16_terms(weight: Tensor) -> Tensor:
    """Three bf16 tensors, stacked, whose sum is exactly the fp32 `weight`. They spare the tokens a copy in fp32."""
    terms = []
    for _ in range(3):
        # The bits are masked because the compiler would drop a cast to bf16 and back.
        terms.append((weight.view(torch.int32) & -(2**16)).view(torch.float32))
        weight = weight - terms[-1]
    return torch.stack(terms).bfloat16()
