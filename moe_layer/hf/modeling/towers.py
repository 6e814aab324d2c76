"""Keeps the ranks of a sharded multimodal model in step when only some of them have an image, or audio.

FSDP2 reduces the gradients that exist, so a tower needs gradients on every rank or on none. They must be on none where
no rank has used it, or the optimizer would decay it.
"""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.placement import is_split
from moe_layer.step.agreement import agreement_of

_MODALITY_OF_TOKENS = "moe_mm_token_type_ids"  # ERNIE-VL's, which has other experts for images


class _Towers:
    """The modules that prepare a language model's input, and which of them have run for its next forward."""

    def __init__(self, holder: nn.Module) -> None:
        self.holder = holder
        self.used: set[str] = set()

    def before_language_model(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        used, self.used = self.used, set()
        if torch.compiler.is_compiling() or _is_capturing() or not is_split(model):
            return None
        anywhere = set().union(*agreement_of(model)(used))
        if not anywhere:
            return None
        if torch.is_grad_enabled():
            towers = (self.holder.get_submodule(name) for name in anywhere)
            own = self.holder.parameters(recurse=False)  # such as an embedding for the end of an image's row
            for parameter in (*own, *(each for tower in towers for each in tower.parameters())):
                if parameter.requires_grad and parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter)
        if not used and _MODALITY_OF_TOKENS in kwargs:
            return args, kwargs | {_MODALITY_OF_TOKENS: _text_that_visits_the_image_experts(kwargs["inputs_embeds"])}
        return None


class _NoteUse:
    def __init__(self, towers: _Towers, name: str) -> None:
        self.towers, self.name = towers, name

    def __call__(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.towers.used.add(self.name)


def _is_capturing() -> bool:
    """No tower can be part of a CUDA graph, since it waits for the host."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _text_that_visits_the_image_experts(inputs: torch.Tensor) -> torch.Tensor:
    """The block calls them if `any()` token is theirs. This rank must too, since it holds some for the other ranks."""
    types = torch.zeros(inputs.shape[:2], dtype=torch.int32, device=inputs.device)
    vars(types)["any"] = lambda: True
    return types


def connect_towers(holder: PreTrainedModel) -> None:
    """Does nothing unless `holder` has a language model with experts, and other modules with weights beside it."""
    children = dict(holder.named_children())
    inner = [child for child in children.values() if any(routed_experts(child))]
    if holder.config.get_text_config() is holder.config or len(inner) != 1 or not isinstance(inner[0], PreTrainedModel):
        return
    others = (inner[0], holder.get_output_embeddings())
    names = [name for name, child in children.items() if child not in others and any(True for _ in child.parameters())]
    if names:
        towers = _Towers(holder)
        inner[0].register_forward_pre_hook(towers.before_language_model, with_kwargs=True)
        for name in names:
            children[name].register_forward_pre_hook(_NoteUse(towers, name))
