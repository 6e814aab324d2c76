"""The sizes of a model that decide its memory and its time, read from its modules on the meta device."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM

from moe_layer import hf
from moe_layer.core.types import Activation
from moe_layer.hf.weights.skeleton import language_model_class, skeleton
from moe_layer.lora.targets import find_targets
from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import routed_experts
from moe_layer.train.models.source import Source, Upcycled

_OUTPUT_PROJECTIONS = ("o_proj", "out_proj")  # transformers' names for what follows attention, or a recurrence


@dataclass(frozen=True)
class Layer:
    """A decoder layer. Widths are numbers for each token."""

    dense: int  # parameters outside the routed experts
    gemm_width: int  # the outputs of all its linear layers
    attention_width: int  # the output of attention, or of the recurrence in its place
    recurrent: bool
    adapted_width: int  # the inputs and outputs of the linear layers that get adapters
    moe: MoEConfig | None

    @property
    def up_width(self) -> int:
        """Of one pair's pre-activation."""
        return 0 if self.moe is None else self.moe.intermediate_size * (1 + Activation(self.moe.activation).gated)

    @property
    def experts(self) -> int:
        """The parameters of all routed experts."""
        moe = self.moe
        return 0 if moe is None else moe.num_experts * moe.hidden_size * (self.up_width + moe.intermediate_size)

    @property
    def expert_adapters(self) -> int:
        """Their adapters' parameters, at rank 1."""
        moe = self.moe
        return 0 if moe is None else moe.num_experts * (2 * moe.hidden_size + self.up_width + moe.intermediate_size)


@dataclass(frozen=True)
class ModelSizes:
    hidden: int
    head: int  # parameters
    root: int  # parameters outside the layers: the embedding, the head and the last norm
    layers: tuple[Layer, ...]
    adapts_head: bool = False
    adapted_root_width: int = 0  # the inputs and outputs of the embedding and the head, if they get adapters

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


def sizes_of(model: Any, adapted_modules: list[str]) -> ModelSizes:
    head = model.get_output_embeddings().weight
    adapted = {model.get_submodule(name) for name in find_targets(model, adapted_modules).layers}
    blocks = find_blocks(model)
    layers = tuple(_layer(block, adapted) for block in blocks)
    ends = [end in adapted for end in (model.get_input_embeddings(), model.get_output_embeddings())]
    root = _count(model) - sum(map(_count, blocks))
    return ModelSizes(head.shape[1], head.numel(), root, layers, ends[1], sum(ends) * sum(head.shape))


def _layer(block: nn.Module, adapted: set[nn.Module]) -> Layer:
    stacks = [experts for _, experts in routed_experts(block)]
    linears = {name: module for name, module in block.named_modules() if isinstance(module, nn.Linear)}
    return Layer(
        dense=_count(block) - sum(map(_count, stacks)),
        gemm_width=sum(linear.out_features for linear in linears.values()),
        attention_width=sum(each.in_features for name, each in linears.items() if name.endswith(_OUTPUT_PROJECTIONS)),
        recurrent=any(isinstance(module, nn.Conv1d) for module in block.modules()),
        adapted_width=sum(each.in_features + each.out_features for each in linears.values() if each in adapted),
        moe=stacks[0].config if stacks else None,
    )


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
