"""The public, differentiable ops. Each checks its arguments, applies autocast and hands over to a backend."""

import functools
import math
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer import reference
from moe_layer.backends import resolve_backend, resolve_fp8_backend
from moe_layer.checks import FLOATS, INDICES, require, require_int, require_one_of, require_tensor
from moe_layer.fp8.cache import WeightCache
from moe_layer.fp8.format import fp8_copies, require_fp8_fits
from moe_layer.kernels.spec import ACTIVATIONS, Activation, Adapter, ExpertWeights, Fp8, Permutation
from moe_layer.precision import accumulation_dtype, cast, compute_dtype, is_autocast

_MAX_PAIRS = 2**30  # row numbers are int32, with room to add a tile to them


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
        gate_up_proj: [E, 2I, H], gate rows first; [E, I, H] for the ungated "relu2".
        down_proj: [E, H, I].
        expert_ids: [T, K]. An id outside [0, E) means no work, and its weight is never read.
        weights: [T, K]. They scale each expert's output, or its input with `pre_mul`.
        transposed: the matrices are [E, in, out].
        interleaved: gate and up alternate.
        max_pairs: a bound on the number of ids in [0, E), which sizes the buffers. If it is too low, the torch
            backend raises; the kernels cannot without a host wait, so the tokens left out come back as NaN.
        adapter: low-rank updates of both matrices, applied without merging.
        fp8: True runs all products but the weights' gradients in FP8, and quantises the weights in each call.
    """
    require_one_of("activation", activation, ACTIVATIONS)
    require(isinstance(fp8, bool | WeightCache), "fp8", "True or False", fp8)
    require(0 < activation_limit < math.inf, "activation_limit", "positive and finite", activation_limit)
    act = Activation(activation, float(activation_limit), interleaved)
    require(act.gated or not interleaved, "interleaved", "False for relu2, which has no gate", interleaved)
    require_tensor("x", x, ("T", "H"), FLOATS)
    experts = _checked_experts(x, ExpertWeights(gate_up_proj, down_proj, gate_up_bias, down_bias), act, transposed)
    if adapter is not None:
        experts = experts._replace(**_checked_adapter(x, adapter, experts)._asdict())
    rows = _checked_row_count(x, expert_ids, max_pairs)
    require_tensor("weights", weights, expert_ids.shape, FLOATS, x.device)

    dtype = compute_dtype(x)
    backend = (resolve_fp8_backend if fp8 else resolve_backend)(backend, x.device, dtype)
    if fp8:
        require(adapter is None, "adapter", "None with fp8", type(adapter))
        biased = gate_up_bias is not None or down_bias is not None
        require_fp8_fits(*experts.down.shape[1:], biased=biased, interleaved=interleaved)
        quantise = functools.partial(fp8_copies, experts, _implementation(backend).quantise_matrices)
        experts = experts._replace(**(fp8.get(quantise) if isinstance(fp8, WeightCache) else quantise()))
    return _implementation(backend).fused_experts(
        cast(x, dtype), experts, expert_ids, cast(weights, accumulation_dtype(dtype)), act, pre_mul, rows, backend
    )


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
    require_tensor("weight", weight, ("E", "out", x.shape[1]), _parameter_dtypes(x), x.device)
    require(weight.numel() > 0, "weight", "non-empty", weight.shape)
    require_tensor("offsets", offsets, (weight.shape[0] + 1,), INDICES, x.device)
    if gather is not None:
        require_tensor("gather", gather, ("rows",), INDICES, x.device)
    rows = (x if gather is None else gather).shape[0]
    require(rows <= _MAX_PAIRS, "the number of rows", "at most 2**30", rows)
    if scatter is not None:
        require_tensor("scatter", scatter, (rows,), INDICES, x.device)
    if x.device.type == "cpu" and not torch.compiler.is_compiling():
        bounds = [0, *offsets.tolist(), rows]
        require(bounds == sorted(bounds), "offsets", f"non-decreasing and within [0, {rows}]", bounds[1:-1])

    dtype = compute_dtype(x)
    backend = resolve_backend(backend, x.device, dtype)
    return _implementation(backend).grouped_gemm(x.to(dtype), weight.to(dtype), offsets, gather, scatter, backend)


def permute(
    x: Tensor, expert_ids: Tensor, num_experts: int, *, max_pairs: int | None = None, backend: str = "auto"
) -> tuple[Tensor, Permutation]:
    """Copies each token once per expert that it chose, in expert order and then in token order.

    Returns T·K rows (or `max_pairs`), zero after the last live one, and the permutation, whose `offsets` suit
    `grouped_gemm`.
    """
    require_tensor("x", x, ("T", "H"), FLOATS)
    require_int("num_experts", num_experts, 1)
    rows = _checked_row_count(x, expert_ids, max_pairs)
    implementation = _implementation(resolve_backend(backend, x.device, x.dtype))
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
    return _implementation(resolve_backend(backend, rows.device, rows.dtype)).unpermute(rows, permutation, weights)


def quantise_rows(x: Tensor, backend: str) -> Fp8:
    """As FP8 experts quantise their input. Not differentiable, and not public."""
    return _implementation(resolve_fp8_backend(backend, x.device, x.dtype)).quantise_rows(x)


def _implementation(backend: str) -> ModuleType:
    if backend == "torch":
        return reference
    from moe_layer.kernels import autograd  # imports Triton

    return autograd


def _parameter_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    return FLOATS if is_autocast(x) else (x.dtype,)


def _checked_experts(x: Tensor, stored: ExpertWeights, activation: Activation, transposed: bool) -> ExpertWeights:
    """The weights as [E, out, in] views in the dtype of the products."""
    H, dtypes, dtype = x.shape[1], _parameter_dtypes(x), compute_dtype(x)
    require_tensor("down_proj", stored.down, ("E", "I", H) if transposed else ("E", H, "I"), dtypes, x.device)
    require(stored.down.numel() > 0, "down_proj", "non-empty", stored.down.shape)
    E, I = stored.down.shape[0], stored.down.shape[1 if transposed else 2]
    width = 2 * I if activation.gated else I
    require_tensor("gate_up_proj", stored.up, (E, H, width) if transposed else (E, width, H), dtypes, x.device)
    if stored.up_bias is not None:
        require_tensor("gate_up_bias", stored.up_bias, (E, width), dtypes, x.device)
    if stored.down_bias is not None:
        require_tensor("down_bias", stored.down_bias, (E, H), dtypes, x.device)
    up, down = cast(stored.up, dtype), cast(stored.down, dtype)
    return ExpertWeights(
        up.mT if transposed else up,
        down.mT if transposed else down,
        None if stored.up_bias is None else stored.up_bias.to(dtype),
        None if stored.down_bias is None else stored.down_bias.to(dtype),
    )


def _checked_adapter(x: Tensor, adapter: Adapter, experts: ExpertWeights) -> Adapter:
    """In the dtype of the products, with zeros that bring the rank to a multiple of 16, as tensor cores want it."""
    require(isinstance(adapter, Adapter), "adapter", "an Adapter", type(adapter))
    padded = []
    for name, (a, b), weight in (("up", adapter[:2], experts.up), ("down", adapter[2:], experts.down)):
        E, outputs, inputs = weight.shape
        require_tensor(f"adapter.{name}_a", a, (E, "r", inputs), FLOATS, x.device)
        require_int(f"the rank of adapter.{name}_a", a.shape[1], 1)
        require_tensor(f"adapter.{name}_b", b, (E, outputs, a.shape[1]), FLOATS, x.device)
        missing = -a.shape[1] % 16
        padded += [F.pad(a.to(weight.dtype), (0, 0, 0, missing)), F.pad(b.to(weight.dtype), (0, missing))]
    return Adapter(*(matrix.contiguous() for matrix in padded))


def _checked_row_count(x: Tensor, expert_ids: Tensor, max_pairs: int | None) -> int:
    require_tensor("expert_ids", expert_ids, (x.shape[0], "K"), INDICES, x.device)
    require(expert_ids.shape[1] > 0, "expert_ids", "at least one slot wide", expert_ids.shape)
    pairs = expert_ids.numel()
    require(pairs <= _MAX_PAIRS, "the size of expert_ids", "at most 2**30", pairs)
    if max_pairs is None:
        return pairs
    require_int("max_pairs", max_pairs, 0)
    return min(max_pairs, pairs)
