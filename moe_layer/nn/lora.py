"""The low-rank factors of experts and of routers."""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer.core.precision import accumulation_dtype
from moe_layer.core.types import Adapter
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.placement import Placement


class ExpertLora(nn.Module):
    """`Experts.lora`: each expert's two matrices act as W + (alpha / rank) · B · A.

    A is [E, rank, in] and B is [E, out, rank], however the experts themselves are stored.
    """

    enabled = True  # False leaves the update out, for PEFT's `disable_adapter`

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
        H, I = config.hidden_size, config.intermediate_size

        def parameter(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(config.num_experts, *shape, device=device, dtype=dtype))

        self.up_a, self.up_b = parameter(rank, H), parameter(config.up_width, rank)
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

    def forward(self, x: Tensor, placement: Placement, run: Callable[[Tensor, Adapter], Tensor]) -> Tensor:
        """`run` uses the factors inside this call, because that is when FSDP2 has them gathered."""
        operand, scale = placement.operand, self.alpha / self.rank if self.enabled else 0
        up_b, down_b = (operand(b) if scale == 1 else operand(b) * scale for b in (self.up_b, self.down_b))
        return run(x, Adapter(operand(self.up_a), up_b, operand(self.down_a), down_b))

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}, dropout={self.dropout}"


class RouterLora(nn.Module):
    """`Router.lora`: what (alpha / rank) · B · A adds to the logits. It has values even beside meta weights."""

    def __init__(self, weight: Tensor, *, rank: int, alpha: float, dropout: float, seed: tuple[int, ...]) -> None:
        super().__init__()
        self.rank, self.alpha, self.dropout = rank, alpha, dropout
        (E, H), dtype = weight.shape, accumulation_dtype(weight.dtype)
        device = "cpu" if weight.is_meta else weight.device
        drawn = np.random.default_rng(seed).uniform(-(H**-0.5), H**-0.5, (rank, H))
        self.a = nn.Parameter(torch.from_numpy(drawn).to(device, dtype))
        self.b = nn.Parameter(torch.zeros(E, rank, device=device, dtype=dtype))

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = F.dropout(tokens, self.dropout, self.training)
        return F.linear(F.linear(tokens, self.a.to(tokens.dtype)), self.b.to(tokens.dtype)) * (self.alpha / self.rank)
