"""Runs a model's decoder layers as the job asks: compiled or not, and recomputed as far as need be."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_layer.core.tracing import tracing_errors
from moe_layer.hf.fast.head import compile_dense_parts
from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.groups import gather_with_block
from moe_layer.step.recompute import eager_forward, repeats_whole_layers, selective_forward

_MOST_GRAPHS = 16  # each kind of layer has one for training and one for evaluation


class Layers:
    """Takes over each layer's `forward`. An engine's hooks lie outside that, so no graph holds its collectives."""

    def __init__(self, model: Any, *, compile: bool, recompute: str, say: Callable[[str], None]) -> None:
        self._stacks = [experts for _, experts in routed_experts(model)]
        self._recompute, self._say, self._eager = recompute, say, eager_forward(recompute)
        self.waits_for_host = any(isinstance(experts.dispatcher, AllToAllDispatcher) for experts in self._stacks)
        self._compiled: Any = None
        if compile and model.restarts is not None:
            say("Its recurrent layers run one document at a time, so this model is not compiled")
        elif compile and self.waits_for_host:
            say("Counted dispatch waits for the host, so only attention, norms and dense MLPs are compiled")
            compile_dense_parts(model)
        elif compile:
            self._compiled = torch.compile(selective_forward(recompute), fullgraph=True, dynamic=False)
            for block in find_blocks(model):
                gather_with_block(block)
        self._tell_experts()
        named = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
        for layer in dict.fromkeys([*find_blocks(model), *named]):
            layer.forward = functools.partial(self._forward, layer)

    @property
    def compiled(self) -> bool:
        return self._compiled is not None

    @property
    def checkpointed_eagerly(self) -> bool:
        return not self.compiled and repeats_whole_layers(self._recompute)

    def _forward(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if self._compiled is not None:
            try:
                with torch.compiler.config.patch(recompile_limit=_MOST_GRAPHS):  # type: ignore[attr-defined]
                    return self._compiled(layer, *args, **kwargs)
            except tracing_errors() as error:
                reason = str(getattr(error, "inner_exception", error)).strip().partition("\n")[0]
                self._say(f"{type(layer).__name__} does not compile whole, so the layers run eagerly: {reason}")
                self._compiled = None
                self._tell_experts()
        return self._eager(layer, *args, **kwargs)

    def _tell_experts(self) -> None:
        """A layer that runs again as a whole makes their pre-activation anyway."""
        for experts in self._stacks:
            experts.recomputes = self._recompute != "none" and not self.checkpointed_eagerly
