"""The torch backend: every op in plain torch, for any device and dtype.

Shapes never depend on values, and rows move by gathers alone, so it compiles whole and repeats bit for bit.
"""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.precision import accumulation_dtype
from moe_layer.core.types import (
    CLAMPED_SWIGLU_SLOPE,
    PLAIN,
    Activation,
    ExpertsCall,
    Permutation,
    Projection,
)
from moe_layer.ops.fp8 import dequantise_matrices, round_rows
from moe_layer.ops.fp8 import quantise_matrices as quantise_matrices
from moe_layer.ops.fp8 import quantise_rows as quantise_rows
from moe_layer.ops.packed import packed_gemm


def fused_experts(call: ExpertsCall) -> Tensor:
    x, expert_ids, weights, experts, options = call
    activation, pre_mul = options.activation, options.pre_mul
    permutation = sort_pairs(expert_ids, experts.up.weight.shape[0], options.rows)
    offsets, expert_of_row = permutation.offsets, _take(expert_ids.flatten(), permutation.pair_of_row)
    if experts.in_fp8:
        return _fp8_experts(call, permutation, expert_of_row).to(x.dtype)

    def project(rows: Tensor, projection: Projection, scale: Tensor | None = None) -> Tensor:
        weight = projection.weight
        if weight.format == PLAIN:
            out = _ragged_matmul(rows, weight.data.to(x.dtype), offsets).to(weights.dtype)
        else:
            out = packed_gemm(rows, weight, offsets, "torch").to(weights.dtype)
        if projection.lora_a is not None and projection.lora_b is not None:
            out = out + _ragged_matmul(_ragged_matmul(rows, projection.lora_a, offsets), projection.lora_b, offsets)
        if scale is not None:
            out = out * scale[:, None]
        return _with_bias(out, projection, expert_of_row)

    scale = _take(weights.flatten(), permutation.pair_of_row) if pre_mul else None
    h = project(permute(x, permutation), experts.up, scale)
    y = project(activate(h, activation).to(x.dtype), experts.down)
    return unpermute(y, permutation, None if pre_mul else weights).to(x.dtype)


def _with_bias(rows: Tensor, projection: Projection, expert_of_row: Tensor, scale: Tensor | None = None) -> Tensor:
    if projection.bias is None:
        return rows
    bias = projection.bias.to(rows.dtype).index_select(0, expert_of_row)
    return rows + (bias if scale is None else bias * scale)


def _fp8_experts(call: ExpertsCall, permutation: Permutation, expert_of_row: Tensor) -> Tensor:
    """Rounds to FP8 where the kernels do. They weight a row after rounding it, and before its gradient is rounded."""
    x, _, weights, experts, options = call
    pre_mul, offsets = options.pre_mul, permutation.offsets
    scale = _take(weights.flatten(), permutation.pair_of_row)[:, None]
    copies = (each.fp8_transposed for each in experts)  # the other copy may have its rows in another order
    up, down = (dequantise_matrices(copy, weights.dtype).mT for copy in copies if copy is not None)
    rows = permute(x.to(weights.dtype), permutation)
    rounded = round_rows(rows)
    h = _Fp8Gemm.apply(rows, experts.up.weight.data, rounded, rounded.detach(), up, offsets)
    a = activate(_with_bias(h * scale if pre_mul else h, experts.up, expert_of_row), options.activation)
    a, rounded = (a, round_rows(a)) if pre_mul else (a * scale, round_rows(a) * scale.detach())
    y = _Fp8Gemm.apply(a, experts.down.weight.data, rounded, a.detach(), down, offsets)
    return unpermute(_with_bias(y, experts.down, expert_of_row, None if pre_mul else scale), permutation, None)


class _Fp8Gemm(torch.autograd.Function):
    """rounded_rows · rounded_weightᵀ, whose gradients go to `rows` and, by way of `kept_rows`, to `weight`."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        rounded_rows: Tensor,
        kept_rows: Tensor,
        rounded_weight: Tensor,
        offsets: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(kept_rows, rounded_weight, offsets)
        return _ragged_matmul(rounded_rows, rounded_weight, offsets)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept_rows, weight, offsets = ctx.saved_tensors
        grad_rows = _ragged_matmul(round_rows(grad), weight.mT, offsets) if ctx.needs_input_grad[0] else None
        return grad_rows, _ragged_outer(grad, kept_rows, offsets) if ctx.needs_input_grad[1] else None, *[None] * 4


def activate(h: Tensor, activation: Activation) -> Tensor:
    if activation.name == "relu2":
        return F.relu(h).square()
    if not activation.gated:
        return F.gelu(h, approximate="tanh" if activation.name == "gelu_tanh" else "none")
    gate, up = (h[..., 0::2], h[..., 1::2]) if activation.interleaved else h.chunk(2, dim=-1)
    if activation.name == "swiglu":
        return F.silu(gate) * up
    if activation.name == "clamped_swiglu":
        gate = gate.clamp(max=activation.limit)
        return gate * torch.sigmoid(CLAMPED_SWIGLU_SLOPE * gate) * (up.clamp(-activation.limit, activation.limit) + 1)
    if activation.name == "preclamped_swiglu":
        return F.silu(gate.clamp(max=activation.limit)) * up.clamp(-activation.limit, activation.limit)
    if activation.name == "postclamped_swiglu":
        return F.silu(gate).clamp(max=activation.limit) * up.clamp(-activation.limit, activation.limit)
    return F.gelu(gate, approximate="tanh" if activation.name == "geglu_tanh" else "none") * up


def grouped_gemm(
    x: Tensor, weight: Tensor, offsets: Tensor, gather: Tensor | None, scatter: Tensor | None, backend: str
) -> Tensor:
    if gather is not None:
        x = _take(x.to(accumulation_dtype(x.dtype)), gather).to(x.dtype)  # backward sums repeated rows in fp32
    rows = x.shape[0]
    offsets = offsets.clamp(0, rows).cummax(0).values
    out = _ragged_matmul(x, weight, offsets)
    if scatter is None:
        return out
    row = torch.arange(rows, device=x.device)
    written = (row >= offsets[0]) & (row < offsets[-1]) & (scatter >= 0) & (scatter < rows)
    source = row.new_full((rows + 1,), -1).scatter(0, torch.where(written, scatter.long(), rows), row)
    return _take(out, source[:rows])


@torch.library.custom_op("moe_layer::reference_sort", mutates_args=())
def _sort(expert_ids: Tensor, num_experts: int, rows: int) -> tuple[Tensor, Tensor, Tensor]:
    live = (expert_ids >= 0) & (expert_ids < num_experts)
    sorted_ids, order = torch.where(live, expert_ids, num_experts).flatten().sort(stable=True)
    offsets = torch.searchsorted(sorted_ids, torch.arange(num_experts + 1, device=order.device), out_int32=True)
    if rows < order.numel() and (needed := int(offsets[-1])) > rows:
        raise ValueError(f"max_pairs must be at least the {needed} live pairs in expert_ids, got {rows}")
    row_of_pair = torch.empty_like(order).scatter_(0, order, torch.arange(order.numel(), device=order.device))
    pair_of_row = torch.where(sorted_ids < num_experts, order, -1)[:rows]
    return offsets, pair_of_row.int(), torch.where(live, row_of_pair.view_as(live), -1).int().contiguous()


@_sort.register_fake
def empty_permutation(expert_ids: Tensor, num_experts: int, rows: int) -> tuple[Tensor, ...]:
    return tuple(expert_ids.new_empty(s, dtype=torch.int32) for s in ((num_experts + 1,), (rows,), expert_ids.shape))


def sort_pairs(expert_ids: Tensor, num_experts: int, rows: int) -> Permutation:
    return Permutation(*_sort(expert_ids, num_experts, rows))


def permute(x: Tensor, permutation: Permutation) -> Tensor:
    # With a copy per pair, backward is a plain sum over K instead of atomic adds.
    K = permutation.row_of_pair.shape[1]
    return _take(x[:, None].expand(-1, K, -1).flatten(0, 1), permutation.pair_of_row)


def unpermute(rows: Tensor, permutation: Permutation, weights: Tensor | None) -> Tensor:
    row_of_pair = permutation.row_of_pair
    pairs = _take(rows, row_of_pair.flatten()).unflatten(0, row_of_pair.shape).to(accumulation_dtype(rows.dtype))
    if weights is not None:
        pairs = pairs * torch.where(row_of_pair >= 0, weights, 0)[..., None]
    return pairs.sum(1).to(rows.dtype)


def _take(source: Tensor, index: Tensor) -> Tensor:
    """source[index], and zeros where the index is out of range."""
    size = source.shape[0]
    padded = torch.cat([source, source.new_zeros(1, *source.shape[1:])])
    return padded.index_select(0, torch.where((index >= 0) & (index < size), index, size))


@torch.library.custom_op("moe_layer::reference_ragged_matmul", mutates_args=())
def _ragged_matmul(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    out = x.new_zeros(x.shape[0], weight.shape[1])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            torch.mm(x[start:end], weight[expert].T, out=out[start:end])
    return out


@torch.library.custom_op("moe_layer::reference_ragged_outer", mutates_args=())
def _ragged_outer(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    out = left.new_zeros(offsets.shape[0] - 1, left.shape[1], right.shape[1])
    for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
        if end > start:
            torch.mm(left[start:end].T, right[start:end], out=out[expert])
    return out


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _ragged_matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
    x, weight, offsets = ctx.saved_tensors
    grad_x = _ragged_matmul(grad, weight.mT, offsets) if ctx.needs_input_grad[0] else None
    grad_weight = _ragged_outer(grad, x, offsets) if ctx.needs_input_grad[1] else None
    return grad_x, grad_weight, None


_ragged_matmul.register_fake(lambda x, weight, offsets: x.new_empty(x.shape[0], weight.shape[1]))
_ragged_outer.register_fake(
    lambda left, right, offsets: left.new_empty(offsets.shape[0] - 1, left.shape[1], right.shape[1])
)
_ragged_matmul.register_autograd(_ragged_matmul_backward, setup_context=_save_inputs)
