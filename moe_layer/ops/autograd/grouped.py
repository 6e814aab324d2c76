"""`grouped_gemm` and its derivatives."""

from typing import Any

import torch
from torch import Tensor

from moe_layer.core.custom_ops import kernel_op
from moe_layer.kernels import rows
from moe_layer.kernels.experts import empty_gradient
from moe_layer.kernels.gemm import runner
from moe_layer.kernels.gemm.plan import Extras, Gemm
from moe_layer.kernels.gemm.schedule import Groups, checked_offsets
from moe_layer.ops.autograd.permutation import gather_rows


def grouped_gemm(
    x: Tensor, weight: Tensor, offsets: Tensor, gather: Tensor | None, scatter: Tensor | None, backend: str
) -> Tensor:
    num_rows = (x if gather is None else gather).shape[0]
    gather, scatter = _checked_index(gather, x.shape[0]), _checked_index(scatter, num_rows)
    return _grouped(x.contiguous(), weight, checked_offsets(offsets, num_rows), gather, scatter, backend)


def _checked_index(index: Tensor | None, size: int) -> Tensor | None:
    return None if index is None else torch.where((index >= 0) & (index < size), index, -1).to(torch.int32)


@kernel_op("grouped_gemm")
def _grouped(
    x: Tensor, weight: Tensor, offsets: Tensor, gather: Tensor | None, scatter: Tensor | None, backend: str
) -> Tensor:
    out = x.new_zeros((x if gather is None else gather).shape[0], weight.shape[1])
    groups = Groups.filling(offsets, out.shape[0])
    runner.run(Gemm("grouped", "linear", groups, x, weight, out, Extras(gather, scatter)), backend)
    return out


@kernel_op("grouped_gemm_weight_grad")
def _grouped_weight_grad(
    x: Tensor, dy: Tensor, weight: Tensor, offsets: Tensor, gather: Tensor | None, backend: str
) -> Tensor:
    grad, groups = empty_gradient(weight), Groups.filling(offsets, dy.shape[0])
    runner.run(Gemm("grouped_dw", "weight_grad", groups, x, dy, grad.mT, Extras(gather)), backend)
    return grad


@kernel_op("sum_by_index")
def _sum_by_index(values: Tensor, index: Tensor, size: int) -> Tensor:
    """index_add without atomics, so that it repeats bit for bit."""
    sorted_index, order = index.sort(stable=True)
    starts = torch.searchsorted(sorted_index, torch.arange(size + 1, device=index.device), out_int32=True)
    return rows.group_sums(values, starts, order, small_groups=True)


def _keep_for_grouped(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.backend = inputs[5]


def _grouped_grad(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, offsets, gather, scatter = ctx.saved_tensors
    dy = dy.contiguous() if scatter is None else gather_rows(dy.contiguous(), scatter, 1, None)
    dx = dweight = None
    if ctx.needs_input_grad[0]:
        dx = _grouped(dy, weight.mT, offsets, None, None, ctx.backend)
        dx = dx if gather is None else _sum_by_index(dx, gather, x.shape[0])
    if ctx.needs_input_grad[1]:
        dweight = _grouped_weight_grad(x, dy, weight, offsets, gather, ctx.backend)
    return dx, dweight, None, None, None, None


_grouped.register_fake(
    lambda x, weight, _, gather, *__: x.new_empty((x if gather is None else gather).shape[0], weight.shape[1])
)
_grouped_weight_grad.register_fake(lambda x, dy, weight, *_: empty_gradient(weight))
_sum_by_index.register_fake(lambda values, index, size: values.new_empty(size, values.shape[1]))
_grouped.register_autograd(_grouped_grad, setup_context=_keep_for_grouped)
