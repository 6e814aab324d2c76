"""The sizes of a model that decide its memory and its time, read from its modules on the meta device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from moe_layer import hf
from moe_layer.hf.weights.skeleton import language_model_class, skeleton
from moe_layer.lora.targets import find_targets
from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import routed_experts
from moe_layer.optim.patterns import matching
from moe_layer.step.activations import LayerSizes, count_parameters
from moe_layer.train.models.source import Source, Upcycled


@dataclass(frozen=True)
class ModelSizes:
    hidden: int
    head: int  # parameters
    root: int  # parameters outside the layers: the embedding, the head and the last norm
    layers: tuple[LayerSizes, ...]
    adapts_head: bool = False
    adapted_root_width: int = 0  # the inputs and outputs of the embedding and the head, if they get adapters
    frozen_dense: int = 0  # parameters that `train.freeze` names
    frozen_experts: int = 0
    untied_embedding: int = 0  # parameters

    @property
    def dense(self) -> int:
        return self.root + sum(layer.dense for layer in self.layers)

    @property
    def experts(self) -> int:
        return sum(layer.experts for layer in self.layers)

    @property
    def moes(self) -> list[MoEConfig]:
        return [layer.moe for layer in self.layers if layer.moe is not None]


def empty_model(source: Source) -> Any:
    """The swapped model on the meta device."""
    if not isinstance(source, Upcycled):
        return hf.swap(skeleton(language_model_class(source.config), source.config, dtype=torch.float32), **source.moe)
    dense = skeleton(AutoModelForCausalLM, source.config, dtype=torch.float32)
    return hf.upcycle(dense, **source.options, **source.moe)


def sizes_of(model: Any, adapted_modules: list[str], freeze: Sequence[str] = ()) -> ModelSizes:
    head = model.get_output_embeddings().weight
    adapted = {model.get_submodule(name) for name in find_targets(model, adapted_modules).layers}
    blocks = find_blocks(model)
    layers = tuple(LayerSizes.of(block, adapted) for block in blocks)
    ends = [end in adapted for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    root = count_parameters(model) - sum(map(count_parameters, blocks))
    frozen = matching(model, freeze, "train.freeze") if freeze else set()
    stacked = {parameter for _, experts in routed_experts(model) for parameter in experts.parameters()}
    dense, experts = (sum(parameter.numel() for parameter in part) for part in (frozen - stacked, frozen & stacked))
    embedding = model.get_input_embeddings().weight
    adapted_root = ends[1], sum(ends) * sum(head.shape)
    untied = 0 if embedding is head else embedding.numel()
    return ModelSizes(head.shape[1], head.numel(), root, layers, *adapted_root, dense, experts, untied)
