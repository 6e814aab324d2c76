"""Routings that a benchmark forces on a model. Its routers still run and train, but tokens go where they are drawn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moe_layer.core.types import Routing
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.rebalancing.assignment import even_out, rank_imbalance, rank_loads

SKEW = 1.62  # the busiest of eight ranks over the mean, under the trained router of Granite 3.1 1B-A400M
_EXPERT_SPREAD = 0.5  # of the logarithm of an expert's popularity
_BISECTIONS = 12


def route_evenly(model: nn.Module, tokens: int, device: torch.device) -> None:
    """Each token goes to experts that are drawn uniformly, as in others' published figures."""
    for _, experts in routed_experts(model):
        ids = torch.rand(tokens, experts.config.num_experts, device=device).topk(experts.config.top_k).indices
        experts.register_buffer("drawn_ids", ids.int(), persistent=False)
        experts.register_forward_pre_hook(_with_drawn_ids)


def skew_routing(model: nn.Module, ranks: int, *, rebalanced: bool) -> float:
    """Draws again, in place, so that rank 0 is the busiest of `ranks`. Returns its load over the mean.

    If `rebalanced`, the experts lie where `rebalance` would have put them after seeing another draw.
    """
    imbalances = []
    for layer, (_, experts) in enumerate(routed_experts(model)):
        drawn: Any = experts.drawn_ids
        random, E = torch.Generator().manual_seed(layer), experts.config.num_experts
        bonus, slots = _skewed_bonus(drawn.shape, E, ranks, random), np.arange(E)
        if rebalanced:
            slots = even_out(ranks * _load(_draw(bonus, drawn.shape, random), E), slots, ranks)
        ids = _draw(bonus, drawn.shape, random)
        busiest = int(rank_loads(_load(ids, E), slots, ranks).argmax())
        drawn.copy_(torch.from_numpy((slots - busiest * (E // ranks)) % E)[ids])
        imbalances.append(rank_imbalance(_load(ids, E), slots, ranks))
    return float(np.mean(imbalances))


def _skewed_bonus(shape: torch.Size, experts: int, ranks: int, random: torch.Generator) -> Tensor:
    """Every expert has a popularity of its own, and the first rank's get as much more as makes the `SKEW`."""
    own, is_first = _EXPERT_SPREAD * torch.randn(experts, generator=random), torch.arange(experts) < experts // ranks
    low, high, sample = -2.0, 4.0, torch.Size([2048, shape[1]])
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        load = _load(_draw(own + middle * is_first, sample, random), experts)
        low, high = (middle, high) if load[: experts // ranks].sum() * ranks < SKEW * load.sum() else (low, middle)
    return own + low * is_first


def _draw(bonus: Tensor, shape: torch.Size, random: torch.Generator) -> Tensor:
    return torch.multinomial(bonus.exp().expand(shape[0], -1), shape[1], generator=random)


def _load(ids: Tensor, experts: int) -> np.ndarray:
    return ids.flatten().bincount(minlength=experts).numpy()


def _with_drawn_ids(experts: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Our layers call their experts with a `Routing`, and transformers' blocks with the ids and the weights apart."""
    x, routing, *others = arguments
    chosen: Tensor = routing.expert_ids if isinstance(routing, Routing) else routing
    ids = torch.where(chosen >= 0, experts.drawn_ids[: len(chosen)], chosen)  # padding keeps its -1
    return x, Routing(ids, routing.weights) if isinstance(routing, Routing) else ids, *others
