"""The experts' low-rank factors, and the forward that applies them unmerged."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer.config import MoEConfig
from moe_layer.experts import Placement
from moe_layer.kernels.spec import Activation, Adapter
from moe_layer.ops import fused_experts
from moe_layer.reference import activate
from moe_layer.sorted_rows import SortedRows


class ExpertLora(nn.Module):
    """`Experts.lora`: each expert's two matrices act as W + (alpha / rank) · B · A.

    A is [E, rank, in] and B is [E, out, rank], however the experts themselves are stored.
    """

    def __init__(
        self,
        config: MoEConfig,
        *,
        rank: int,
        alpha: float,
        dropout: float,
        seed: tuple[int, ...],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.config, self.rank, self.alpha, self.dropout, self.seed = config, rank, alpha, dropout, seed
        self.activation = Activation(config.activation, config.activation_limit, config.interleaved)
        H, I = config.hidden_size, config.intermediate_size

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(config.num_experts, *shape, device=device, dtype=dtype))

        self.up_a, self.up_b = parameter(rank, H), parameter(2 * I if self.activation.gated else I, rank)
        self.down_a, self.down_b = parameter(rank, I), parameter(H, rank)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self, placement: Placement | None = None) -> None:
        """As PEFT does: A is uniform and B is zero. Each expert has a stream of its own, the same on any device."""
        if self.up_a.is_meta:
            return
        for number, (a, b) in enumerate(((self.up_a, self.up_b), (self.down_a, self.down_b))):
            stored, (experts, *within) = (placement or Placement()).local_part(a)
            bound = a.shape[2] ** -0.5
            for expert, target in enumerate(stored, experts.start):
                drawn = np.random.default_rng([*self.seed, expert, number]).uniform(-bound, bound, a.shape[1:])
                target.copy_(torch.from_numpy(drawn)[tuple(within)])
            b.zero_()

    def forward(self, placement: Placement, *operands: Tensor, **options: Any) -> Tensor:
        """Takes what `fused_experts` takes."""
        operand, scale = placement.operand, self.alpha / self.rank
        up_b, down_b = (operand(b) if scale == 1 else operand(b) * scale for b in (self.up_b, self.down_b))
        adapter = Adapter(operand(self.up_a), up_b, operand(self.down_a), down_b)
        if self.training and self.dropout > 0:
            return self._with_dropout(adapter, *operands, **options)
        return fused_experts(*operands, **options, adapter=adapter)  # type: ignore[arg-type]

    def _with_dropout(self, adapter: Adapter, *operands: Tensor, **options: Any) -> Tensor:
        """Each row has a mask of its own, so the rows must exist, which they never do in the fused op."""
        (x, up, down, expert_ids, weights), config = operands, self.config
        batch = SortedRows(x, expert_ids, len(up), max_pairs=options["max_pairs"], backend=config.backend)

        def project(rows: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor:
            low = batch.project(F.dropout(rows, self.dropout), a.to(rows.dtype))
            frozen = batch.project(rows, weight.mT if config.transposed else weight, bias)
            return frozen + batch.project(low, b.to(low.dtype))

        rows = (batch.x * batch.per_row(weights)[:, None]).to(x.dtype) if config.pre_mul else batch.x
        h = project(rows, up, options["gate_up_bias"], adapter.up_a, adapter.up_b)
        y = project(activate(h, self.activation), down, options["down_bias"], adapter.down_a, adapter.down_b)
        return batch.combine(y, None if config.pre_mul else weights)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}, dropout={self.dropout}"
