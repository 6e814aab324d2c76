"""The experts one GEMM at a time, for what `fused_experts` cannot express."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.core.precision import accumulation_dtype, compute_dtype
from moe_layer.core.types import PLAIN, ExpertWeights, Projection, Routing, Weight
from moe_layer.ops.api import grouped_gemm, permute, unpermute
from moe_layer.ops.packed import packed_gemm


@dataclass(frozen=True, eq=False)  # Dynamo hashes a callable before it has its fields
class UnfusedExperts:
    """A function of rows and their routing, like `StoredExperts`, in which the sorted rows exist as a tensor."""

    weights: ExpertWeights  # plain ones are [E, in, out] if `transposed`
    activate: Callable[[Tensor], Tensor]
    pre_mul: bool = False
    transposed: bool = False
    backend: str = "auto"
    dropout: float = 0.0  # on the adapters' inputs
    after_down: Callable[[Tensor, Tensor], Tensor] | None = None  # of the rows, and each one's expert

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        up, down = self.weights
        batch = _SortedRows(x, routing, up.weight.shape[0], self.backend)
        rows = (batch.x * batch.per_row(routing.weights)[:, None]).to(x.dtype) if self.pre_mul else batch.x
        h = self._project(batch, rows, up)
        y = self._project(batch, self.activate(h).to(h.dtype), down)
        if self.after_down is not None:
            y = self.after_down(y, batch.expert_of_row)
        return batch.combine(y, None if self.pre_mul else routing.weights)

    def _project(self, batch: "_SortedRows", rows: Tensor, projection: Projection) -> Tensor:
        weight, a, b = projection.weight, projection.lora_a, projection.lora_b
        if weight.format == PLAIN:
            out = batch.project(rows, weight.data.mT if self.transposed else weight.data)
        else:
            out = batch.project_packed(rows, weight)
        if projection.bias is not None:
            out = (out + projection.bias.to(accumulation_dtype(out.dtype))[batch.expert_of_row]).to(out.dtype)
        if a is None or b is None:
            return out
        low = batch.project(F.dropout(rows, self.dropout), a.to(rows.dtype))
        return out + batch.project(low, b.to(low.dtype))


class _SortedRows:
    """A batch in expert order: `x` has a row for each token-expert pair, and zeros after the last live one."""

    def __init__(self, x: Tensor, routing: Routing, num_experts: int, backend: str) -> None:
        self.backend, ids = backend, routing.expert_ids
        self.x, self.permutation = permute(x, ids, num_experts, max_pairs=routing.max_pairs, backend=backend)
        self.expert_of_row = self.per_row(ids)

    def per_row(self, values: Tensor) -> Tensor:
        """[T, K] in row order, and zero after the last live row."""
        pairs = self.permutation.pair_of_row
        return torch.where(pairs >= 0, values.flatten()[pairs.clamp(min=0)], 0)

    def project(self, rows: Tensor, weight: Tensor) -> Tensor:
        """Each row through its expert's matrix in `weight` [E, out, in]."""
        return grouped_gemm(rows, weight, self.permutation.offsets, backend=self.backend)

    def project_packed(self, rows: Tensor, weight: Weight) -> Tensor:
        dtype = compute_dtype(rows)
        backend = resolve_backend(self.backend, rows.device, dtype)
        return packed_gemm(rows.to(dtype), weight, self.permutation.offsets, backend)

    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        return unpermute(rows, self.permutation, weights=weights, backend=self.backend)
