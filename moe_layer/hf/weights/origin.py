"""Which published checkpoint a model's weights came from. Its exports take from there what it did not load."""

import os
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import AutoConfig, PreTrainedModel

from moe_layer.hf.internals import loaded_revision
from moe_layer.hf.weights.skeleton import skeleton


@dataclass(frozen=True)
class Origin:
    name: str  # on the hub, or an absolute path
    revision: str | None = None

    @classmethod
    def at(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Origin":
        path = os.path.expanduser(name)
        return cls(os.path.abspath(path) if os.path.isdir(path) else str(name), revision)

    def prefixes(self, model: PreTrainedModel) -> dict[str, str]:
        """`prefixes_in` the class that the checkpoint names. Empty unless `model` is only its language model."""
        if model.config.get_text_config() is not model.config:
            return {}
        try:
            config = AutoConfig.from_pretrained(self.name, revision=self.revision, trust_remote_code=False)
        except (OSError, ValueError):  # it has moved, which is no reason to lose an adapter
            return {}
        return {} if type(config) is type(model.config) else prefixes_in(skeleton(None, config), model)


def remember_origin(model: PreTrainedModel, name: str | os.PathLike[str], revision: str | None = None) -> None:
    model.moe_origin = Origin.at(name, revision)


def origin_of(model: Any) -> Origin | None:
    """None for random weights, although their config may bear a checkpoint's name."""
    if "moe_origin" in vars(model):
        return model.moe_origin
    was_loaded = getattr(model, "_weight_conversions", None) is not None and model.name_or_path
    return Origin.at(model.name_or_path, loaded_revision(model.config)) if was_loaded else None


def prefixes_in(whole: PreTrainedModel, part: PreTrainedModel) -> dict[str, str]:
    """What a multimodal model calls the children of its language model, such as "model.": "model.language_model."."""

    def name_in(model: nn.Module, wanted: nn.Module | None) -> str | None:
        return next((name for name, module in model.named_modules() if module is wanted), None)

    decoder = next((module for module in whole.modules() if type(module) is type(part.base_model)), None)
    pairs = ((part.base_model, decoder), (part.get_output_embeddings(), whole.get_output_embeddings()))
    names = [(name_in(part, own), name_in(whole, theirs)) for own, theirs in pairs]
    return {f"{own}.": f"{theirs}." for own, theirs in names if own and theirs and own != theirs and decoder}


def renamed(key: str, prefixes: dict[str, str]) -> str:
    return next((new + key.removeprefix(old) for old, new in prefixes.items() if key.startswith(old)), key)
