"""Routings that a benchmark forces on a model. Its routers still run and train, but tokens go where they are drawn."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.core.types import Routing
from moe_layer.nn.experts import routed_experts

# The busiest of eight ranks over the mean, on unseen text under the trained router of Granite 3.1 1B-A400M.
SKEWED, REBALANCED = 1.62, 1.05


def route_evenly(model: nn.Module, tokens: int, device: torch.device) -> None:
    """Each token goes to experts that are drawn uniformly, as in others' published figures."""
    for _, experts in routed_experts(model):
        experts.register_buffer("drawn_ids", _even_ids(experts, tokens, device), persistent=False)
        experts.register_forward_pre_hook(_with_drawn_ids)


def crowding(ids: Tensor, held: int, ranks: int, load: float) -> Tensor:
    """For each of the evenly routed pairs, one of rank 0's `held` experts that takes it over, or else -1.

    Rank 0 then has `load` times the mean. Its experts are far from equally popular.
    """
    is_taken = torch.rand(ids.shape, device=ids.device) < (load - 1) / (ranks - 1)
    popular = (torch.rand(ids.shape, device=ids.device).square() * held).to(ids.dtype)
    return popular.where(is_taken, -1)


def crowded(ids: Tensor, takers: Tensor, held: int) -> Tensor:
    return takers.where((takers >= 0) & ((ids < 0) | (ids >= held)), ids)


def skew_routing(model: nn.Module, ranks: int, load: float) -> None:
    """Draws again, in place. For real ranks: a lone one gets its extra pairs from its mirror."""
    for _, experts in routed_experts(model):
        drawn, held = experts.get_buffer("drawn_ids"), experts.config.num_experts // ranks
        even = _even_ids(experts, len(drawn), drawn.device)
        drawn.copy_(crowded(even, crowding(even, held, ranks, load), held))


def _even_ids(experts: Any, tokens: int, device: torch.device) -> Tensor:
    return torch.rand(tokens, experts.config.num_experts, device=device).topk(experts.config.top_k).indices.int()


def _with_drawn_ids(experts: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Our layers call their experts with a `Routing`, and transformers' blocks with the ids and the weights apart."""
    x, routing, *others = arguments
    chosen: Tensor = routing.expert_ids if isinstance(routing, Routing) else routing
    ids = torch.where(chosen >= 0, experts.drawn_ids[: len(chosen)], chosen)  # padding keeps its -1
    return x, Routing(ids, routing.weights) if isinstance(routing, Routing) else ids, *others
