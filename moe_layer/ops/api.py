"""The public, differentiable ops. Each checks its arguments, applies autocast and hands over to a backend."""

import math

import torch
from torch import Tensor

from moe_layer.core.backends import resolve_backend, resolve_fp8_backend, resolve_shared_backend
from moe_layer.core.checks import FLOATS, INDICES, require, require_int, require_one_of, require_tensor
from moe_layer.core.precision import accumulation_dtype, compute_dtype
from moe_layer.core.types import (
    ACTIVATIONS,
    Activation,
    Adapter,
    ExpertWeights,
    Fp8,
    Permutation,
    Projection,
    Routing,
    Weight,
)
from moe_layer.ops.fp8_cache import WeightCache
from moe_layer.ops.stored_experts import (
    MAX_PAIRS,
    StoredExperts,
    checked_row_count,
    implementation_of,
    parameter_dtypes,
)


def fused_experts(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    pre_mul: bool = False,
    backend: str = "auto",
    activation: str = "swiglu",
    activation_limit: float = 7.0,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    transposed: bool = False,
    interleaved: bool = False,
    max_pairs: int | None = None,
    adapter: Adapter | None = None,
    fp8: bool | WeightCache = False,
) -> Tensor:
    """Sends each token through its K experts and sums the weighted results: [T, H] in and out.

    Args:
        gate_up_proj: [E, 2I, H], gate rows first; [E, I, H] for an ungated activation.
        down_proj: [E, H, I].
        expert_ids: [T, K]. An id outside [0, E) means no work, and its weight is never read.
        weights: [T, K]. They scale each expert's output, or its input with `pre_mul`.
        transposed: the matrices are [E, in, out].
        interleaved: gate and up alternate.
        max_pairs: a bound on the number of ids in [0, E), which sizes the buffers. If it is too low, the torch
            backend raises; the kernels cannot without a host wait, so the tokens left out come back as NaN.
        adapter: low-rank updates of both matrices, applied without merging.
        fp8: True runs all GEMMs but the weights' gradients in FP8, and quantises the weights in each call.
    """
    require_one_of("activation", activation, ACTIVATIONS)
    require(isinstance(fp8, bool | WeightCache), "fp8", "True or False", fp8)
    require(0 < activation_limit < math.inf, "activation_limit", "positive and finite", activation_limit)
    act = Activation(activation, float(activation_limit), interleaved)
    require(act.gated or not interleaved, "interleaved", f"False for {activation}, which has no gate", interleaved)
    require(adapter is None or isinstance(adapter, Adapter), "adapter", "an Adapter", type(adapter))
    up_a, up_b, down_a, down_b = adapter or (None,) * 4
    up = Projection(Weight(gate_up_proj), gate_up_bias, up_a, up_b)
    down = Projection(Weight(down_proj), down_bias, down_a, down_b)
    experts = StoredExperts(ExpertWeights(up, down), act, pre_mul, transposed, backend, fp8)
    return experts(x, Routing(expert_ids, weights, max_pairs=max_pairs))


def grouped_gemm(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    *,
    gather: Tensor | None = None,
    scatter: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """out[scatter[r]] = x[gather[r]] @ weight[e].T for each row r from offsets[e] up to offsets[e + 1].

    `weight` is [E, out, in] with any strides, and `offsets` is [E + 1]. The result has as many rows as `gather`, or
    as `x` without it; those that no group writes are zero. `gather` may repeat an index and `scatter` may not. An
    index out of range reads zeros or writes nothing. Offsets that fall or leave the rows raise on the CPU; on a GPU,
    where looking would cost a host wait, they are clamped.
    """
    require_tensor("x", x, ("rows", "in"), FLOATS)
    require_tensor("weight", weight, ("E", "out", x.shape[1]), parameter_dtypes(x), x.device)
    require(weight.numel() > 0, "weight", "non-empty", weight.shape)
    require_tensor("offsets", offsets, (weight.shape[0] + 1,), INDICES, x.device)
    if gather is not None:
        require_tensor("gather", gather, ("rows",), INDICES, x.device)
    rows = (x if gather is None else gather).shape[0]
    require(rows <= MAX_PAIRS, "the number of rows", "at most 2**30", rows)
    if scatter is not None:
        require_tensor("scatter", scatter, (rows,), INDICES, x.device)
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        bounds = [0, *offsets.tolist(), rows]
        require(bounds == sorted(bounds), "offsets", f"non-decreasing and within [0, {rows}]", bounds[1:-1])

    dtype = compute_dtype(x)
    backend = resolve_backend(backend, x.device, dtype)
    return implementation_of(backend).grouped_gemm(x.to(dtype), weight.to(dtype), offsets, gather, scatter, backend)


def permute(
    x: Tensor, expert_ids: Tensor, num_experts: int, *, max_pairs: int | None = None, backend: str = "auto"
) -> tuple[Tensor, Permutation]:
    """Copies each token once per expert that it chose, in expert order and then in token order.

    Returns T·K rows (or `max_pairs`), zero after the last live one, and the permutation, whose `offsets` suit
    `grouped_gemm`.
    """
    require_tensor("x", x, ("T", "H"), FLOATS)
    require_int("num_experts", num_experts, 1)
    rows = checked_row_count(x, expert_ids, max_pairs)
    implementation = implementation_of(resolve_shared_backend(backend, x.device, x.dtype))
    permutation = implementation.sort_pairs(expert_ids, num_experts, rows)
    return implementation.permute(x, permutation), permutation


def unpermute(
    rows: Tensor, permutation: Permutation, *, weights: Tensor | None = None, backend: str = "auto"
) -> Tensor:
    """Sums each token's rows, times `weights` [T, K] if given, in fp32 and in slot order. Returns [T, H]."""
    require(isinstance(permutation, Permutation), "permutation", "the second result of permute", type(permutation))
    require_tensor("rows", rows, (permutation.pair_of_row.shape[0], "H"), FLOATS, permutation.offsets.device)
    if weights is not None:
        require_tensor("weights", weights, permutation.row_of_pair.shape, FLOATS, rows.device)
        weights = weights.to(accumulation_dtype(rows.dtype))
    implementation = implementation_of(resolve_shared_backend(backend, rows.device, rows.dtype))
    return implementation.unpermute(rows, permutation, weights)


def quantise_rows(x: Tensor, backend: str) -> Fp8:
    """As FP8 experts quantise their input. Not differentiable, and not public."""
    return implementation_of(resolve_fp8_backend(backend, x.device, x.dtype)).quantise_rows(x)
