"""The kernels as differentiable `torch.library` ops, behind the same functions as `moe_layer.reference`."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_layer import reference
from moe_layer.kernels import block, products, rows, sort
from moe_layer.kernels.block import Block, Wanted, empty_gradient
from moe_layer.kernels.gemm import Extras, Gemm
from moe_layer.kernels.launch import kernel_op
from moe_layer.kernels.schedule import Groups, checked_offsets
from moe_layer.kernels.spec import Activation, ExpertWeights, Permutation


def _dense(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.contiguous()


# The experts


def fused_experts(
    x: Tensor,
    experts: ExpertWeights,
    expert_ids: Tensor,
    weights: Tensor,
    activation: Activation,
    pre_mul: bool,
    num_rows: int,
    backend: str,
) -> Tensor:
    inputs = (x.contiguous(), experts.up, experts.down, _dense(experts.up_bias), _dense(experts.down_bias))
    inputs += (weights.contiguous(),)
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    return _experts(*inputs, expert_ids.contiguous(), num_rows, trains, *activation, pre_mul, backend)[0]


@kernel_op("experts")
def _experts(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    expert_ids: Tensor,
    num_rows: int,
    keep_hidden: bool,
    activation: str,
    limit: float,
    interleaved: bool,
    pre_mul: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns y, then what backward needs: the first product and the permutation."""
    permutation = sort.sort_pairs(expert_ids, up.shape[0], num_rows)
    experts = ExpertWeights(up, down, up_bias, down_bias)
    call = Block(x, experts, weights, permutation, Activation(activation, limit, interleaved), pre_mul)
    y, hidden = block.forward(call, keep_hidden, functools.partial(products.run, backend=backend))
    return y, x.new_empty(0, up.shape[1]) if hidden is None else hidden, *permutation


@_experts.register_fake
def _(x: Tensor, up: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    expert_ids, num_rows, keep_hidden = rest[4:7]
    hidden = x.new_empty(num_rows if keep_hidden else 0, up.shape[1])
    return x.new_empty(x.shape), hidden, *reference.empty_permutation(expert_ids, up.shape[0], num_rows)


@kernel_op("experts_backward")
def _experts_backward(
    x: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None,
    down_bias: Tensor | None,
    weights: Tensor,
    expert_ids: Tensor | None,
    hidden: Tensor,
    permutation: list[Tensor],
    dy: Tensor,
    wanted: list[bool],
    activation: str,
    limit: float,
    interleaved: bool,
    pre_mul: bool,
    backend: str,
) -> list[Tensor]:
    """Returns the wanted gradients alone."""
    experts = ExpertWeights(up, down, up_bias, down_bias)
    call = Block(x, experts, weights, Permutation(*permutation), Activation(activation, limit, interleaved), pre_mul)
    run = functools.partial(products.run, backend=backend)
    return [grad for grad in block.backward(call, hidden, dy, expert_ids, Wanted(*wanted), run) if grad is not None]


@_experts_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    inputs = [tensor for tensor, wanted in zip(arguments[:6], arguments[10], strict=True) if wanted]
    return [empty_gradient(tensor) if tensor.ndim == 3 else tensor.new_empty(tensor.shape) for tensor in inputs]


def _keep_for_experts(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    down_bias, expert_ids = inputs[4], inputs[6]
    ctx.save_for_backward(*inputs[:6], None if down_bias is None else expert_ids, *output[1:])
    ctx.options = inputs[9:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient as large as `hidden`


def _experts_grad(ctx: Any, dy: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    wanted = [needed and dy is not None for needed in ctx.needs_input_grad]
    grads = iter(())
    if dy is not None:
        saved = ctx.saved_tensors
        grads = iter(_experts_backward(*saved[:8], list(saved[8:]), dy.contiguous(), wanted[:6], *ctx.options))
    return tuple(next(grads) if needed else None for needed in wanted)


_experts.register_autograd(_experts_grad, setup_context=_keep_for_experts)


# grouped_gemm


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
    groups = Groups(offsets, out.shape[0])
    products.run(Gemm("grouped", "linear", groups, x, weight, out, Extras(gather, scatter)), backend)
    return out


@kernel_op("grouped_gemm_weight_grad")
def _grouped_weight_grad(
    x: Tensor, dy: Tensor, weight: Tensor, offsets: Tensor, gather: Tensor | None, backend: str
) -> Tensor:
    grad, groups = empty_gradient(weight), Groups(offsets, dy.shape[0])
    products.run(Gemm("grouped_dw", "weight_grad", groups, x, dy, grad.mT, Extras(gather)), backend)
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
    dy = dy.contiguous() if scatter is None else _gather_rows(dy.contiguous(), scatter, 1, None)
    dx = dweight = None
    if ctx.needs_input_grad[0]:
        dx = _grouped(dy, weight.mT, offsets, None, None, ctx.backend)
        dx = dx if gather is None else _sum_by_index(dx, gather, x.shape[0])
    if ctx.needs_input_grad[1]:
        dweight = _grouped_weight_grad(x, dy, weight, offsets, gather, ctx.backend)
    return dx, dweight, None, None, None, None


_grouped.register_fake(lambda x, weight, _, gather, *__: x.new_empty((x if gather is None else gather).shape[0], weight.shape[1]))
_grouped_weight_grad.register_fake(lambda x, dy, weight, *_: empty_gradient(weight))
_sum_by_index.register_fake(lambda values, index, size: values.new_empty(size, values.shape[1]))
_grouped.register_autograd(_grouped_grad, setup_context=_keep_for_grouped)


# permute and unpermute: each is the other's backward


def sort_pairs(expert_ids: Tensor, num_experts: int, num_rows: int) -> Permutation:
    return Permutation(*_sort(expert_ids, num_experts, num_rows))


def permute(x: Tensor, permutation: Permutation) -> Tensor:
    return _permute(x.contiguous(), permutation.pair_of_row, permutation.row_of_pair)


def unpermute(sorted_rows: Tensor, permutation: Permutation, weights: Tensor | None) -> Tensor:
    return _unpermute(sorted_rows.contiguous(), permutation.pair_of_row, permutation.row_of_pair, _dense(weights))


@kernel_op("sort_pairs")
def _sort(expert_ids: Tensor, num_experts: int, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    offsets, pair_of_row, row_of_pair = sort.sort_pairs(expert_ids, num_experts, num_rows)
    return offsets, pair_of_row, row_of_pair


@kernel_op("permute")
def _permute(x: Tensor, pair_of_row: Tensor, row_of_pair: Tensor) -> Tensor:
    return rows.gather_rows(x, pair_of_row, row_of_pair.shape[1])


@kernel_op("unpermute")
def _unpermute(sorted_rows: Tensor, pair_of_row: Tensor, row_of_pair: Tensor, weights: Tensor | None) -> Tensor:
    return rows.combine(sorted_rows, row_of_pair, weights)


@kernel_op("gather_rows")
def _gather_rows(source: Tensor, index: Tensor, top_k: int, weights: Tensor | None) -> Tensor:
    return rows.gather_rows(source, index, top_k, weights)


@kernel_op("pair_dots")
def _pair_dots(tokens: Tensor, sorted_rows: Tensor, row_of_pair: Tensor) -> Tensor:
    return rows.pair_dots(tokens, sorted_rows, row_of_pair)


def _keep_for_permute(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _permute_grad(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return _unpermute(grad.contiguous(), *ctx.saved_tensors, None), None, None


def _keep_for_unpermute(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    sorted_rows, *indices, weights = inputs
    ctx.save_for_backward(sorted_rows if weights is not None and weights.requires_grad else None, *indices, weights)


def _unpermute_grad(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    sorted_rows, pair_of_row, row_of_pair, weights = ctx.saved_tensors
    grad = grad.contiguous()
    grad_rows = _gather_rows(grad, pair_of_row, row_of_pair.shape[1], weights) if ctx.needs_input_grad[0] else None
    return grad_rows, None, None, None if sorted_rows is None else _pair_dots(grad, sorted_rows, row_of_pair)


def _like_rows(source: Tensor, index: Tensor, *_: Any) -> Tensor:
    return source.new_empty(index.shape[0], source.shape[1])


_sort.register_fake(reference.empty_permutation)
_permute.register_fake(_like_rows)
_gather_rows.register_fake(_like_rows)
_unpermute.register_fake(lambda sorted_rows, _, row_of_pair, weights: _like_rows(sorted_rows, row_of_pair))
_pair_dots.register_fake(lambda tokens, _, row_of_pair: tokens.new_empty(row_of_pair.shape, dtype=torch.float32))
_permute.register_autograd(_permute_grad, setup_context=_keep_for_permute)
_unpermute.register_autograd(_unpermute_grad, setup_context=_keep_for_unpermute)
