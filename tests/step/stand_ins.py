"""The compiler and CUDA graphs on a CPU. Graphs are traced and partitioned, and a replay runs its Python again."""

import functools
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch._dynamo.utils import counters

from moe_layer.core.assignments import assigned
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.placement import local_tensor
from moe_layer.step import compiling, layer_capture, layer_graphs, layers, step
from moe_layer.step.recompute import Recompute


def without_inductor(set_attribute=setattr):
    """Which takes a minute on a CPU. Returns a function that counts the graphs compiled since."""
    torch.compiler.reset()
    counters.clear()
    compiling.compiled.cache_clear()
    compiling.compiled_part.cache_clear()
    set_attribute(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    set_attribute(layer_graphs, "compile_with_inductor", torch._dynamo.lookup_backend("aot_eager"))
    return lambda: counters["stats"]["unique_graphs"]


class PoolOnHost:
    """As with real graphs, a replay reads the tensors that its capture read, and writes to those that it returned."""

    reserved_bytes, growing = 0, staticmethod(nullcontext)

    def __init__(self, events):
        self.events = events

    def finish(self):
        pass

    def capture(self, run):
        self.events.append("capture")
        results, trains = run(), torch.is_grad_enabled()

        def replay():
            self.events.append("replay")
            with torch.set_grad_enabled(trains):
                for result, fresh in zip(results, run(), strict=True):
                    if result is not None:
                        local_tensor(result).data.copy_(local_tensor(fresh).data)

        return replay, results


def graphs_on_host(set_attribute):
    """Returns the list of captures and replays."""
    events = []
    set_attribute(layers.Layers, "_may_capture", lambda *_: True)
    set_attribute(
        layers,
        "Budget",
        lambda *_, **__: SimpleNamespace(
            fits_graphs=lambda *_, **__: True, least_recompute=lambda *_, **__: Recompute("none")
        ),
    )
    set_attribute(layers.Layers, "_measures_memory", lambda *_: True)
    set_attribute(layer_graphs.LayerGraphs, "new_pool", lambda *_: PoolOnHost(events))
    set_attribute(layer_capture, "unowned_view", torch.Tensor.detach)
    set_attribute(torch.cuda, "get_rng_state", lambda *_: torch.get_rng_state())
    set_attribute(torch.cuda, "set_rng_state", lambda state, *_: torch.set_rng_state(state))
    return events


class PassGraphsOnHost:
    """As with a real graph, a replay looks its experts up in the tables that there were at its capture."""

    reserved_bytes, rehearsing = 0, staticmethod(nullcontext)

    def __init__(self, model, device):
        self._stacks, self._tables = [experts for _, experts in routed_experts(model)], None

    @property
    def is_captured(self):
        return self._tables is not None

    def replay(self, kind, run, micro_batch):
        self._tables = self._tables or [(each, "slot_of_expert", each.slot_of_expert) for each in self._stacks]
        with assigned(self._tables):
            return run(micro_batch)

    def release(self):
        self._tables = None


def pass_graphs_on_host():
    step.PassGraphs, step.noting_host_waits = PassGraphsOnHost, lambda: nullcontext([])
    step.Step._obstacle_to_graphs = lambda _: None
