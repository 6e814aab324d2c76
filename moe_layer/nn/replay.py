"""Records a whole model's routing, and makes a later pass follow it, as reinforcement learning needs."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from moe_layer.core.checks import require
from moe_layer.nn.adopted import load_counters
from moe_layer.nn.counting import LoadCounter
from moe_layer.nn.router import Router

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.uint16, torch.int32, torch.int64)


@contextmanager
def record_routing(model: nn.Module) -> Iterator[list[Tensor]]:
    """Gives a list. When the block ends, it holds each forward pass's expert ids, as [tokens, MoE layers, K].

    They are this rank's tokens and the experts' global numbers. A recomputation is not recorded again.
    """
    counters, passes = _counters(model).values(), list[Tensor]()
    recordings: list[list[Tensor]] = [[] for _ in counters]
    for counter, recording in zip(counters, recordings, strict=True):
        counter.recording = recording
    try:
        yield passes
    finally:
        for counter in counters:
            counter.recording = None
    passes += [torch.stack(layers, 1) for layers in zip(*recordings, strict=True)]


@contextmanager
def replay_routing(model: nn.Module, expert_ids: Tensor) -> Iterator[None]:
    """Forward passes within the block use these experts. Each router still weights them, and so trains.

    Args:
        expert_ids: [..., layers, K], with a row for each token. The layers are the MoE layers, or all of the model's,
            as inference engines record them. A token with an id of -1 in a layer is routed there as usual.
    """
    routers = _counters(model)
    for name, router in routers.items():
        if not isinstance(router, Router):
            raise ValueError(f"replay_routing needs our router, and {name} keeps its own: see hf.register_family")
    is_valid = isinstance(expert_ids, Tensor) and expert_ids.dtype in _INTEGERS and expert_ids.ndim >= 3
    require(is_valid, "expert_ids", "integers of shape [..., layers, K]", getattr(expert_ids, "shape", expert_ids))
    columns = expert_ids.flatten(0, -3).long().unbind(1)
    chosen = [columns[place] for place in _places(list(routers), len(columns))]
    for (name, router), ids in zip(routers.items(), chosen, strict=True):
        E, K = router.config.num_experts, router.config.top_k
        require(ids.shape[1] == K, "the last axis of expert_ids", f"top_k ({K})", ids.shape[1])
        require(bool(((ids >= -1) & (ids < E)).all()), f"the expert_ids of {name}", f"from -1 to {E - 1}", "others")
    for router, ids in zip(routers.values(), chosen, strict=True):
        router.replayed = ids.to(router.counting_device)
    try:
        yield
    finally:
        for router in routers.values():
            router.replayed = None


def _counters(model: nn.Module) -> dict[str, LoadCounter]:
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    counters = dict(load_counters(model))
    require(bool(counters), "model", "a module that holds a MoELayer", type(model).__name__)
    return counters


def _places(names: list[str], layers: int) -> list[int]:
    """Of the MoE layers among the recorded ones."""
    if layers == len(names):
        return list(range(layers))
    numbers = [int(found[0]) for name in names if (found := re.search(r"\b\d+\b", name))]
    fits = len(set(numbers)) == len(names) and max(numbers) < layers
    require(fits, "the layers of expert_ids", f"the {len(names)} MoE layers, or all of the model's", layers)
    return numbers
