"""transformers' decoder layers under `step.Layers`: packed attention, and outputs collected through the compiler."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from moe_layer.core.assignments import Assignment, assigned
from moe_layer.core.tracing import call_with_temporary_assignments
from moe_layer.hf.fast.attention import packed_attention_settings
from moe_layer.hf.fast.documents import Documents, Reach
from moe_layer.hf.fast.fp8_linears import linears_in_fp8
from moe_layer.hf.fast.mixers import packed_forward
from moe_layer.hf.fast.norms import norms_in_compiled, norms_outside
from moe_layer.hf.fast.recurrent import mixers_without_ops, recurrent_mixers, restarting_at, settings_against_waiting
from moe_layer.hf.internals import CHECKPOINTING_ATTRIBUTE, collect_outputs_into, collected_outputs
from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import routed_experts
from moe_layer.step.compiling import hidden_of
from moe_layer.step.layers import Layers
from moe_layer.step.recompute import class_forward

_BORDERS = {"seq_idx", "cu_seq_lens_q"}  # in transformers' own terms


def _collecting_forward(layer: nn.Module, *args: Any, moe_collects: tuple[str, ...], **kwargs: Any) -> Any:
    """The layer's result, and what transformers' hooks within it record, such as router logits."""
    return call_with_temporary_assignments(_collect, layer, moe_collects, args, kwargs)


def _collect(layer: nn.Module, keys: tuple[str, ...], args: Any, kwargs: Any) -> tuple[Any, dict[str, list[Tensor]]]:
    collected: dict[str, list[Tensor]] = {key: [] for key in keys}
    undo = collect_outputs_into(collected)
    try:
        return class_forward(layer, *args, **kwargs), collected
    finally:
        undo()


class _Parts(NamedTuple):
    """Of a layer."""

    attention_settings: list[Assignment]
    with_moe_config: list[Any]
    mixers: list[nn.Module]
    without_unread_keys: list[Assignment]
    quicker_parts: list[Assignment]


class DecoderLayers(Layers):
    forward = staticmethod(_collecting_forward)
    documents: Documents | None = None  # of the forward in progress, if its attention is packed

    @staticmethod
    def blocks_of(model: nn.Module) -> list[nn.Module]:
        """Layers that share a parameter are among them, since they recompute and compile like any other."""
        blocks = find_blocks(model)
        lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        beside = (layer for layers in lists if any(layer in blocks for layer in layers) for layer in layers)
        return list(
            dict.fromkeys([*blocks, *(each for each in beside if isinstance(each, GradientCheckpointingLayer))])
        )

    @functools.cached_property
    def mixers(self) -> set[nn.Module]:
        return set(recurrent_mixers(self.model))

    @functools.cached_property
    def loops_over_documents(self) -> bool:
        """On the host, so that no layer can be compiled or captured."""
        return bool(mixers_without_ops(self.model))

    @functools.cached_property
    def _around_layers(self) -> list[Assignment]:
        norms = norms_outside(self.model, self.blocks) if self._compiles else []
        return self._own_checkpointing(self.blocks) + settings_against_waiting(self.model) + norms

    def prepare(self) -> None:
        """Lists each layer's settings before a pass assigns the whole model's, which change what the listing reads."""
        if not self._is_prepared:
            super().prepare()
            self._parts = self._list_parts()

    @contextmanager
    def running(self, *args: Any, **kwargs: Any) -> Iterator[None]:
        """Older releases of transformers checkpoint around a layer's hooks, before `run` is reached."""
        with super().running(*args, **kwargs), assigned(self._around_layers):
            yield

    @staticmethod
    def _own_checkpointing(layers: list[nn.Module]) -> list[Assignment]:
        """The recomputation that was chosen takes the place of transformers' own."""
        return [(layer, CHECKPOINTING_ATTRIBUTE, False) for layer in layers]

    def run(self, layer: nn.Module, settings: list[Assignment], args: Any, kwargs: Any) -> Any:
        settings = settings + self._own_checkpointing([layer]) + self._parts[layer].quicker_parts
        kwargs = {name: value for name, value in kwargs.items() if not name.startswith("output_")}
        if not kwargs.get("return_shared_kv_states"):
            settings += self._parts[layer].without_unread_keys
        if (documents := self.documents) is not None:
            settings += self._packed_settings(layer, documents)
            args = tuple(_with_starts(each, documents) for each in args)
            kwargs = {name: _with_starts(each, documents) for name, each in kwargs.items()}
            if self._parts[layer].mixers and not self.loops_over_documents:
                kwargs |= _mixer_arguments(documents)
        elif (mixers := self._parts[layer].mixers) and not self.loops_over_documents and not _BORDERS & kwargs.keys():
            # Beside attention that cannot be packed, each sequence is one document.
            settings += [(mixer, "forward", packed_forward(mixer)) for mixer in mixers]
            hidden = hidden_of(args, kwargs)
            kwargs["seq_idx"] = torch.arange(hidden.shape[1], device=hidden.device).repeat(len(hidden), 1)
        wanted = collected_outputs()
        keys = tuple(key for key in wanted if "hidden_states" not in key)  # those are recorded around the layer
        result, collected = super().run(layer, settings, args, kwargs | {"moe_collects": keys})
        for key, values in collected.items():
            wanted[key] += values
        return result

    def _packed_settings(self, layer: nn.Module, documents: Documents) -> list[Assignment]:
        attention, moe_parts, mixers, *_ = self._parts[layer]
        settings = [*attention, *((mixer, "forward", self._mixer_forward(mixer, documents)) for mixer in mixers)]
        if not documents.reads_padding:
            settings += [(part, "config", _skipping_padding(part.config)) for part in moe_parts]
        return settings

    def _mixer_forward(self, mixer: nn.Module, documents: Documents) -> Any:
        if self.loops_over_documents:
            return restarting_at(mixer, documents)
        return packed_forward(mixer)

    def _compiled_parts(self, current: Any, layer: nn.Module) -> list[Assignment]:
        """A compiled part runs its class's own `forward`, in which a mixer would not restart."""
        return [each for each in super()._compiled_parts(current, layer) if each[0] not in self.mixers]

    def _without_unread_keys(self, layer: nn.Module) -> list[Assignment]:
        """Gemma's last layers leave their keys for later ones, also if there are none, and would compile apart."""
        storing = [part for part in layer.modules() if getattr(part, "store_full_length_kv", False)]
        if storing and any(getattr(part, "is_kv_shared_layer", False) for part in self.model.modules()):
            return []
        return [(part, "store_full_length_kv", False) for part in storing]

    def _list_parts(self) -> dict[nn.Module, _Parts]:
        in_fp8 = any(experts.config.fp8 for _, experts in routed_experts(self.model))
        return {
            layer: _Parts(
                packed_attention_settings(layer),
                [part for part in layer.modules() if isinstance(vars(part).get("config"), MoEConfig)],
                [child for child in layer.children() if child in self.mixers],
                self._without_unread_keys(layer),
                norms_in_compiled(layer) + (linears_in_fp8(layer) if in_fp8 else []),
            )
            for layer in self.blocks
        }


def _with_starts(argument: Any, documents: Documents) -> Any:
    """Span starts in the place of each `Reach`. Some layers get a dict with every kind of mask."""
    if isinstance(argument, dict) and any(isinstance(each, Reach) for each in argument.values()):
        return {name: _with_starts(each, documents) for name, each in argument.items()}
    return documents.starts(argument) if isinstance(argument, Reach) else argument


def _mixer_arguments(documents: Documents) -> dict[str, Tensor | None]:
    """Padding is a document of its own, so its inputs are zeroed only where somebody may read its outputs."""
    zeroes_padding = documents.reads_padding and documents.is_real is not documents.is_kept
    return {"attention_mask": documents.is_real if zeroes_padding else None, "seq_idx": documents.position_ids}


@functools.cache
def _skipping_padding(config: MoEConfig) -> MoEConfig:
    return replace(config, skip_padding=True)
