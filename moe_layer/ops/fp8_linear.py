"""A dense linear layer whose result and input gradient come from e4m3 operands, with a scale for each whole row.

The quantising is plain torch, so that the compiler fuses it into the kernels that make the operands.
"""

from typing import Any

import torch
from torch import Tensor

from moe_layer.core.backends import is_hopper
from moe_layer.core.custom_ops import declare_role, kernel_op
from moe_layer.core.private_api import private_api_of
from moe_layer.ops.fp8 import quantise_blocks


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, in bf16. The weight's gradient is a product of the unrounded operands."""
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _row_by_row(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (x, weight), (wants_x, wants_weight) = ctx.saved_tensors, ctx.needs_input_grad
        return _row_by_row(dy, weight.T) if wants_x else None, dy.T @ x if wants_weight else None


def _row_by_row(left: Tensor, right: Tensor) -> Tensor:
    (a, a_scales), (b, b_scales) = (quantise_blocks(each.contiguous(), (1,)) for each in (left, right))
    return _product(a_scales, b_scales.T, a, b.T)


@kernel_op("fp8_product")
def _product(a_scales: Tensor, b_scales: Tensor, a: Tensor, b: Tensor) -> Tensor:
    if not (is_hopper(a.device) and a.numel()):  # the experts are emulated there too
        return ((a.float() * a_scales) @ (b.float() * b_scales)).bfloat16()
    with private_api_of("torch"):
        return torch._scaled_mm(a, b, a_scales.contiguous(), b_scales.contiguous(), out_dtype=torch.bfloat16)


_product.register_fake(lambda a_scales, b_scales, a, b: a.new_empty(a.shape[0], b.shape[1], dtype=torch.bfloat16))
declare_role("gemm", "moe_layer::fp8_product")
