"""Routed experts inside another library's block, under that block's own router."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.core.checks import require
from moe_layer.core.custom_ops import declare_role
from moe_layer.core.precision import accumulation_dtype, is_autocast
from moe_layer.core.types import PLAIN, ChoiceRule, Routing
from moe_layer.nn.counting import LoadCounter, balances_global_batch
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.layer import MoELayer
from moe_layer.nn.router import Router
from moe_layer.ops.routing import choose

# A family's own choice must not be made again in backward, where other rounding could break a tie differently.
declare_role("routing", "aten::topk")


class BiasPlace(NamedTuple):
    module: nn.Module
    buffer_name: str


class AdoptedExperts(Experts, LoadCounter):
    """They count the loads of the experts that were chosen. To balance those, the router lends its logits or its bias.

    Of their `config`, the fields that say how a router chooses mean nothing, except `top_k`.
    """

    padding_mask: Tensor | None = None  # lent by the decoder layer for the length of its forward
    lent_logits: Tensor | None = None  # from the router's forward until this one's
    logits_source: tuple[nn.Module, ...] = ()  # which lends them; in a tuple, so that it is not a child
    bias_place: BiasPlace | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:  # type: ignore[override]
        """The signature of transformers' experts interface: [T, H], [T, K] and [T, K]."""
        x, mask = hidden_states.to(self._input_dtype(hidden_states)), self.padding_mask
        # A block that splits its tokens between several sets of experts leaves no way to tell which are padding.
        mask = mask.to(x.device).flatten() if mask is not None and mask.numel() == x.shape[0] else None
        routing = Routing(top_k_index, top_k_weights.to(accumulation_dtype(x.dtype)))
        routing = self._balanced(routing, mask) if self.config.has_aux_loss else self.replay(routing, mask)
        return super().forward(x, routing, None, self.state).to(hidden_states.dtype)

    @property
    def selection_bias(self) -> Tensor | None:  # type: ignore[override]
        if self.bias_place is None:
            return None
        bias = getattr(*self.bias_place)
        require(bias.dtype == torch.float32, self.bias_place.buffer_name, "in float32 for bias_update_rate", bias.dtype)
        return bias

    @property
    def global_load(self) -> Tensor | None:  # type: ignore[override]
        """The router holds it, since every tensor of the experts is split between ranks."""
        return self.logits_source[0].global_load if balances_global_batch(self.config) else None  # type: ignore[return-value]

    def _balanced(self, routing: Routing, mask: Tensor | None) -> Routing:
        """As in transformers' own load loss, probabilities are a softmax of the logits, however the router scores."""
        config, logits, self.lent_logits = self.config, self.lent_logits, None
        if logits is None:
            raise RuntimeError("a balancing loss needs the router's logits: call the block, and not its experts alone")
        # Some routers have further choices, which stand for no expert.
        logits = logits.flatten(0, -2)[:, : config.num_experts].to(routing.weights.dtype)
        choice = choose(logits, ChoiceRule.largest(config.top_k), None, mask, 1, routing.expert_ids)
        return self._scored_and_counted(self._without_padding(routing, mask), choice, mask)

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
