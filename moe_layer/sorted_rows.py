"""The experts one product at a time, for what `fused_experts` cannot express."""

import torch
from torch import Tensor

from moe_layer.ops import grouped_gemm, permute, unpermute
from moe_layer.precision import accumulation_dtype


class SortedRows:
    """A batch in expert order: `x` has a row for each token-expert pair, and zeros after the last live one."""

    def __init__(
        self, x: Tensor, expert_ids: Tensor, num_experts: int, *, max_pairs: int | None = None, backend: str = "auto"
    ) -> None:
        self.backend = backend
        self.x, self.permutation = permute(x, expert_ids, num_experts, max_pairs=max_pairs, backend=backend)
        self.expert_of_row = self.per_row(expert_ids)

    def per_row(self, values: Tensor) -> Tensor:
        """[T, K] in row order, and zero after the last live row."""
        pairs = self.permutation.pair_of_row
        return torch.where(pairs >= 0, values.flatten()[pairs.clamp(min=0)], 0)

    def project(self, rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Each row through its expert's matrix in `weight` [E, out, in]."""
        out = grouped_gemm(rows, weight, self.permutation.offsets, backend=self.backend)
        if bias is None:
            return out
        return (out + bias.to(accumulation_dtype(out.dtype))[self.expert_of_row]).to(out.dtype)

    def combine(self, rows: Tensor, weights: Tensor | None) -> Tensor:
        return unpermute(rows, self.permutation, weights=weights, backend=self.backend)
