"""`permute` and `unpermute`: each is the other's backward."""

from typing import Any

import torch
from torch import Tensor

from moe_layer.core.custom_ops import kernel_op
from moe_layer.core.types import Permutation
from moe_layer.kernels import rows, sort
from moe_layer.ops import reference


def sort_pairs(expert_ids: Tensor, num_experts: int, num_rows: int) -> Permutation:
    return Permutation(*_sort(expert_ids, num_experts, num_rows))


def permute(x: Tensor, permutation: Permutation) -> Tensor:
    return _permute(x.contiguous(), permutation.pair_of_row, permutation.row_of_pair)


def unpermute(sorted_rows: Tensor, permutation: Permutation, weights: Tensor | None) -> Tensor:
    weights = None if weights is None else weights.contiguous()
    return _unpermute(sorted_rows.contiguous(), permutation.pair_of_row, permutation.row_of_pair, weights)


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
def gather_rows(source: Tensor, index: Tensor, top_k: int, weights: Tensor | None) -> Tensor:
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
    grad_rows = gather_rows(grad, pair_of_row, row_of_pair.shape[1], weights) if ctx.needs_input_grad[0] else None
    return grad_rows, None, None, None if sorted_rows is None else _pair_dots(grad, sorted_rows, row_of_pair)


def _like_rows(source: Tensor, index: Tensor, *_: Any) -> Tensor:
    return source.new_empty(index.shape[0], source.shape[1])


_sort.register_fake(reference.empty_permutation)
_permute.register_fake(_like_rows)
gather_rows.register_fake(_like_rows)
_unpermute.register_fake(lambda sorted_rows, _, row_of_pair, weights: _like_rows(sorted_rows, row_of_pair))
_pair_dots.register_fake(lambda tokens, _, row_of_pair: tokens.new_empty(row_of_pair.shape, dtype=torch.float32))
_permute.register_autograd(_permute_grad, setup_context=_keep_for_permute)
_unpermute.register_autograd(_unpermute_grad, setup_context=_keep_for_unpermute)
