"""`rebalance`: evens out the ranks' work by moving experts between them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from moe_layer.core.checks import require
from moe_layer.nn.balance import router_states
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.router_state import RouterState
from moe_layer.parallel.placement import SlicePlacement, mesh_of
from moe_layer.parallel.rebalancing.assignment import even_out, rank_imbalance
from moe_layer.parallel.rebalancing.migration import move_experts, parameters_of, stacks_of, table_of


class Move(NamedTuple):
    """What `rebalance` did in one layer. The figures are the busiest rank's load over the mean, on the loads seen."""

    experts: int  # how many changed places
    before: float
    after: float


class SplitLayer(NamedTuple):
    """A layer whose experts lie on several ranks."""

    experts: Experts
    state: RouterState
    mesh: DeviceMesh

    @property
    def ep_size(self) -> int:
        return self.mesh["ep"].size()


def rebalance(model: nn.Module, optimizer: Optimizer | Sequence[Optimizer] | None) -> dict[str, Move]:
    """Moves experts between ranks where the loads seen so far show that it pays. The mathematics does not change.

    Call it on every rank, between steps. Weights, adapters, gradients and optimizer state move in place. The next
    `state_dict()` or `load_state_dict()` of the model or the optimizer puts them back in order, so it too must run on
    every rank, between steps. Before you capture a CUDA graph yourself, call `rebalance` once, so that the graph reads
    the table. `Step` and the fast path need no such care.

    Args:
        optimizer: every optimizer that trains the experts, or None if they are frozen. DeepSpeed's is found by itself.

    Returns:
        The layers in which experts moved, named as in `routing_stats`. At EP 1 there are none.
    """
    layers = split_layers(model)
    optimizers = checked_optimizers(layers, optimizer)
    moves = {}
    for name, layer in layers.items():
        load, slots = _take_load(layer), table_of(layer.experts).cpu().numpy().copy()
        better = even_out(load, slots, layer.ep_size)
        if moved := int((better != slots).sum()):
            move_experts(layer.experts, better.tolist(), optimizers)
            moves[name] = Move(moved, *(rank_imbalance(load, table, layer.ep_size) for table in (slots, better)))
    return moves


def split_layers(model: nn.Module) -> dict[str, SplitLayer]:
    """By the names of `routing_stats`, which are those of the modules that hold the experts."""
    states, layers = router_states(model), {}
    for name, experts in routed_experts(model):
        if (mesh := mesh_of(experts)) is not None:
            holder = max((key for key in states if name.startswith(f"{key}.".lstrip("."))), key=len)
            layers[holder] = SplitLayer(experts, states[holder], mesh)
    return layers


def checked_optimizers(layers: dict[str, SplitLayer], given: Any) -> list[Optimizer]:
    """Raises unless every layer could move, so that a job learns of it at once and not at its first move."""
    optimizers = list(given) if isinstance(given, Sequence) else [] if given is None else [given]
    placement = next((layer.experts.placement for layer in layers.values()), None)
    if placement is None:
        return []
    if isinstance(placement, SlicePlacement):
        optimizers = placement.optimizers()
    optimizers = [getattr(each, "optimizer", each) for each in optimizers]  # accelerate wraps them
    expected = "a torch optimizer, a list of them, or None"
    require(all(isinstance(each, Optimizer) for each in optimizers), "optimizer", expected, type(given))
    trained = parameters_of(optimizers)
    owners: dict[nn.Parameter, str] = {}
    for name, (experts, *_) in layers.items():
        stacks_of(experts, optimizers)
        for key, parameter in experts.named_parameters(f"{name}.experts".lstrip(".")):
            if owners.setdefault(parameter, key) != key:
                raise ValueError(f"rebalance cannot move experts that are tied, as {owners[parameter]} and {key} are")
            if parameter.requires_grad and parameter not in trained and not isinstance(placement, SlicePlacement):
                raise ValueError(
                    f"{key} trains, and its optimizer state would be left behind: pass the optimizer that holds it, "
                    "or a list of optimizers"
                )
    return optimizers


def _take_load(layer: SplitLayer) -> np.ndarray:
    """The ended steps' loads, which count half at each later look, and those of the step in progress."""
    state, mesh = layer.state, layer.mesh
    load = torch.zeros_like(table_of(layer.experts))
    if state.load_seen is not None:
        load += state.load_seen
        state.load_seen = state.load_seen // 2
    if state.current is not None:
        load += state.current.counts[: len(load)] * mesh.size()  # this rank's alone
    for group in mesh.get_all_groups():  # a mean: the ranks must agree, whichever of them `update_balance` summed over
        dist.all_reduce(load, group=group)
    return load.cpu().numpy() // mesh.size()
