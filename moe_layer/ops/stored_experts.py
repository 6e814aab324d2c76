"""From experts as they are stored to an `ExpertsCall`: checks, autocast and the choice of backend."""

import functools
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.backends import resolve_backend, resolve_fp8_backend
from moe_layer.core.checks import FLOATS, INDICES, require, require_int, require_tensor
from moe_layer.core.precision import accumulation_dtype, cast, compute_dtype, is_autocast
from moe_layer.core.types import (
    PLAIN,
    Activation,
    ExpertOptions,
    ExpertsCall,
    ExpertWeights,
    GradDestination,
    Projection,
    Routing,
    Weight,
)
from moe_layer.ops import reference
from moe_layer.ops.fp8 import fp8_copies, require_fp8_fits
from moe_layer.ops.fp8_cache import WeightCache

MAX_PAIRS = 2**30  # row numbers are int32, with room to add a tile to them


@dataclass(frozen=True, eq=False)  # Dynamo hashes a callable before it has its fields
class StoredExperts:
    """Experts that the fused op can run: a function of rows and their routing."""

    weights: ExpertWeights  # plain ones are [E, in, out] if `transposed`
    activation: Activation
    pre_mul: bool = False
    transposed: bool = False
    backend: str = "auto"
    fp8: bool | WeightCache = False
    recomputes: bool = False  # backward runs the up GEMM again, instead of keeping its result

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        call = self.checked_call(x, routing)
        return implementation_of(call.options.backend).fused_experts(call)

    def checked_call(self, x: Tensor, routing: Routing) -> ExpertsCall:
        require_tensor("x", x, ("T", "H"), FLOATS)
        dtype, experts = compute_dtype(x), self._checked_weights(x)
        rows = checked_row_count(x, routing.expert_ids, routing.max_pairs)
        require_tensor("weights", routing.weights, routing.expert_ids.shape, FLOATS, x.device)
        backend = self.backend_for(x)
        if self.fp8:
            experts = self._in_fp8(experts, dtype, backend)
        trains = torch.is_grad_enabled() and (x.requires_grad or routing.weights.requires_grad or _any_trains(experts))
        kept_rows = rows if trains and not self.recomputes else 0
        options = ExpertOptions(*self.activation, self.pre_mul, backend, rows, kept_rows)
        weights = cast(routing.weights, accumulation_dtype(dtype))
        return ExpertsCall(cast(x, dtype), routing.expert_ids, weights, experts, options)

    def backend_for(self, x: Tensor) -> str:
        return (resolve_fp8_backend if self.fp8 else resolve_backend)(self.backend, x.device, compute_dtype(x))

    def _checked_weights(self, x: Tensor) -> ExpertWeights:
        """With plain matrices as [E, out, in] views."""
        up, down = self.weights
        H, transposed = x.shape[1], self.transposed and down.weight.format == PLAIN
        if down.weight.format == PLAIN:
            shape = ("E", "I", H) if transposed else ("E", H, "I")
            require_tensor("down_proj", down.weight.data, shape, _weight_dtypes(x, down), x.device)
            require(down.weight.data.numel() > 0, "down_proj", "non-empty", down.weight.shape)
        E, I = down.weight.shape[0], down.weight.shape[1 if transposed else 2]
        width = self.activation.up_width(I)
        if up.weight.format == PLAIN:
            sizes = (E, H, width) if transposed else (E, width, H)
            require_tensor("gate_up_proj", up.weight.data, sizes, _weight_dtypes(x, up), x.device)
        return ExpertWeights(
            _checked_projection("up", up, (E, width, H), x, transposed),
            _checked_projection("down", down, (E, H, I), x, transposed),
        )

    def _in_fp8(self, experts: ExpertWeights, dtype: torch.dtype, backend: str) -> ExpertWeights:
        up, down = experts
        require(up.lora_a is None, "adapter", "None with fp8", "an Adapter")
        require(up.weight.format == PLAIN, "fp8", "False for experts that are quantised already", True)
        require_fp8_fits(*down.weight.shape[1:])
        quantise_matrices = implementation_of(backend).quantise_matrices
        quantise = functools.partial(fp8_copies, experts, dtype, self.activation.interleaved, quantise_matrices)
        up_copies, down_copies = self.fp8.get(quantise) if isinstance(self.fp8, WeightCache) else quantise()
        return ExpertWeights(
            Projection(up.weight, up.bias, None, None, up_copies[0], up_copies[1], up.grad),
            Projection(down.weight, down.bias, None, None, down_copies[0], down_copies[1], down.grad),
        )


def _checked_projection(
    name: str, stored: Projection, shape: tuple[int, int, int], x: Tensor, transposed: bool
) -> Projection:
    (E, outputs, inputs), dtype = shape, compute_dtype(x)
    weight, bias, a, b, _, _, grad = stored
    if weight.format == PLAIN:
        data = cast(weight.data, dtype) if weight.data.requires_grad else weight.data  # else the op casts it
        weight = Weight(data.mT if transposed else data)
    if grad is not None and transposed:
        grad = GradDestination(grad.total.mT, grad.scale)
    if bias is not None:
        require_tensor(
            "gate_up_bias" if name == "up" else "down_bias", bias, (E, outputs), parameter_dtypes(x), x.device
        )
        bias = bias.to(dtype)
    if a is not None and b is not None:
        require_tensor(f"adapter.{name}_a", a, (E, "r", inputs), FLOATS, x.device)
        require_int(f"the rank of adapter.{name}_a", a.shape[1], 1)
        require_tensor(f"adapter.{name}_b", b, (E, outputs, a.shape[1]), FLOATS, x.device)
        missing = -a.shape[1] % 16  # zeros bring the rank to what tensor cores want
        a, b = F.pad(a.to(dtype), (0, 0, 0, missing)).contiguous(), F.pad(b.to(dtype), (0, missing)).contiguous()
    return Projection(weight, bias, a, b, None, None, grad)


def _weight_dtypes(x: Tensor, projection: Projection) -> tuple[torch.dtype, ...]:
    """A weight whose gradient has a destination is a master weight."""
    return parameter_dtypes(x) if projection.grad is None else FLOATS


def _any_trains(experts: ExpertWeights) -> bool:
    tensors = [tensor for each in experts for tensor in (each.weight.data, each.bias, each.lora_a, each.lora_b)]
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def implementation_of(backend: str) -> ModuleType:
    if backend == "torch":
        return reference
    from moe_layer.ops import autograd  # imports Triton

    return autograd


def parameter_dtypes(x: Tensor) -> tuple[torch.dtype, ...]:
    return FLOATS if is_autocast(x) else (x.dtype,)


def checked_row_count(x: Tensor, expert_ids: Tensor, max_pairs: int | None) -> int:
    require_tensor("expert_ids", expert_ids, (x.shape[0], "K"), INDICES, x.device)
    require(expert_ids.shape[1] > 0, "expert_ids", "at least one slot wide", expert_ids.shape)
    pairs = expert_ids.numel()
    require(pairs <= MAX_PAIRS, "the size of expert_ids", "at most 2**30", pairs)
    if max_pairs is None:
        return pairs
    require_int("max_pairs", max_pairs, 0)
    return min(max_pairs, pairs)
