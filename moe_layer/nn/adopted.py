"""Routed experts inside another library's block, under that block's own router."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from moe_layer.core.precision import accumulation_dtype, is_autocast
from moe_layer.core.types import PLAIN, Routing
from moe_layer.nn.counting import LoadCounter
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.layer import MoELayer
from moe_layer.nn.router import Router


class AdoptedExperts(Experts, LoadCounter):
    """They see only the experts that were chosen, so they count loads, and have no balancing losses or bias.

    Of their `config`, the fields that describe a router mean nothing, except `top_k`.
    """

    selection_bias = global_load = None
    padding_mask: Tensor | None = None  # lent by the decoder layer for the length of its forward

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        """The signature of transformers' experts interface: [T, H], [T, K] and [T, K]."""
        x, mask = hidden_states.to(self._input_dtype(hidden_states)), self.padding_mask
        # A block that splits its tokens between several sets of experts leaves no way to tell which are padding.
        mask = mask.to(x.device) if mask is not None and mask.numel() == x.shape[0] else None
        routing = self.replay(Routing(top_k_index, top_k_weights.to(accumulation_dtype(x.dtype))), mask)
        return super().forward(x, routing, None, self.state).to(hidden_states.dtype)

    @property
    def counting_device(self) -> torch.device:
        return self.down_proj.device

    def _input_dtype(self, x: Tensor) -> torch.dtype:
        """Some families keep their residual stream in fp32 beside 16-bit experts."""
        if is_autocast(x) or self.weight_format != PLAIN:
            return x.dtype
        return getattr(self.placement, "dtype", None) or self.down_proj.dtype


def load_counters(model: nn.Module) -> Iterator[tuple[str, LoadCounter]]:
    """What keeps each MoE layer's statistics, with the layer's name. For adopted experts the layer is their parent."""
    for name, module in model.named_modules():
        if isinstance(module, MoELayer):
            # Not `module.router`, which an adapter library may have wrapped.
            yield name, next(child for child in module.modules() if isinstance(child, Router))
        elif isinstance(module, AdoptedExperts):
            parent = name.replace(".base_layer", "").rpartition(".")[0]
            is_only_child = sum(1 for _ in routed_experts(model.get_submodule(parent))) == 1
            yield parent if is_only_child else name, module
