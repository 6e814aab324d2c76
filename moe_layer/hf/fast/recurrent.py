"""What else carries information along a row, and must stop at the borders of documents."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.core.assignments import Assignment
from moe_layer.hf.fast.documents import Documents
from moe_layer.hf.fast.mixers import has_stand_ins
from moe_layer.hf.internals import uses_attention_interface
from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.experts import routed_experts

_SOFTMAX_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_RECURRENT_LAYERS = {"linear_attention", "conv", "mamba"}
_PER_TOKEN_LAYERS = {"moe", "mlp"}
_MASK_MAKER = "create_recurrent_attention_mask"


def obstacle_to_packing(model: Any) -> str | None:
    """Why the documents of one row cannot be kept apart, if they cannot."""
    name, kinds = type(model).__name__, set(_layer_kinds(model))
    if not uses_attention_interface(model):
        return f"{name} does not use transformers' attention interface"
    if unknown := kinds - _SOFTMAX_LAYERS - _RECURRENT_LAYERS - _PER_TOKEN_LAYERS:
        return f"{name} has layers of the kind {min(unknown)}"
    mixers = recurrent_mixers(model)
    if kinds & _RECURRENT_LAYERS and not mixers:
        return f"the linear attention of {name} is of a kind that we cannot restart"
    restarted = {module for mixer in mixers for module in mixer.modules()}
    for module in (module for block in find_blocks(model) for module in block.modules() if module not in restarted):
        if isinstance(module, nn.Conv1d) or type(module).__name__.endswith(("Indexer", "Compressor")):
            return f"the {type(module).__name__} of {name} looks across the borders of documents"
    return None


def recurrent_mixers(model: Any) -> list[nn.Module]:
    """Mamba, gated delta nets and short convolutions: what a layer has in place of attention."""
    return [
        child
        for block, kind in zip(find_blocks(model), _layer_kinds(model), strict=False)
        for child in block.children()
        if kind in _RECURRENT_LAYERS and not any(routed_experts(child))
        if any(isinstance(module, nn.Conv1d) for module in child.modules())
    ]


def mixers_without_ops(model: Any) -> list[nn.Module]:
    """They run on one document at a time, which takes the documents' lengths to the host."""
    is_recurrent = bool(set(_layer_kinds(model)) & _RECURRENT_LAYERS - {"conv"})
    return [mixer for mixer in recurrent_mixers(model) if not has_stand_ins(mixer, is_recurrent=is_recurrent)]


def _layer_kinds(model: Any) -> Sequence[str]:
    return getattr(model.config.get_text_config(), "layer_types", None) or ()


def settings_against_waiting(model: nn.Module) -> list[Assignment]:
    """transformers reads the padding mask on the host to see whether it can drop it, which no CUDA graph allows."""
    classes = {base for module in model.modules() for base in type(module).__mro__}
    sources = {inspect.getmodule(each) for each in classes}
    return [(source, _MASK_MAKER, _padding_mask) for source in sources if hasattr(source, _MASK_MAKER)]


def _padding_mask(
    config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, *_: Any, **__: Any
) -> Tensor | None:
    if attention_mask is None or attention_mask.ndim != 2:
        return None
    return attention_mask[:, -inputs_embeds.shape[1] :]


def restarting_at(mixer: nn.Module, documents: Documents) -> Callable[..., Any]:
    """A `forward` that runs the mixer on one document at a time."""

    def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if "attention_mask" in kwargs:
            kwargs["attention_mask"] = None  # padding is a document of its own
        pieces = hidden_states.flatten(0, 1)[None].split(documents.lengths, 1)
        results = [type(mixer).forward(mixer, piece, *args, **kwargs) for piece in pieces]
        returns_tuple = isinstance(results[0], tuple)
        joined = torch.cat([result[0] if returns_tuple else result for result in results], 1)
        joined = joined.view(*hidden_states.shape[:2], -1)
        return (joined, *results[0][1:]) if returns_tuple else joined

    return forward
