"""Which published checkpoint a model's weights came from. Its exports take from there what training did not change."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from moe_layer.hf.internals import loaded_revision, was_loaded
from moe_layer.hf.weights.skeleton import skeleton
from moe_layer.hf.weights.stored.configs import read_config
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.hub import Origin, Snapshot, cached_snapshot, snapshot_of
from moe_layer.hf.weights.stored.schemes import stored_schemes
from moe_layer.lora.peft_format import with_prefixes
from moe_layer.lora.peft_layers import unwrapped


class MissingBaseError(OSError):
    """The files that a model was loaded from can no longer be read."""


def remember_origin(model: Any, origin: Origin) -> None:
    model.moe_origin = origin


def name_adapters_as_in(config: PreTrainedConfig, model: Any) -> None:
    """An adapter must load on the class that its base names, of which `model` may be only the language model."""
    if type(config) is not type(model.config):
        model.published_prefixes = _prefixes_in(skeleton(None, config), model)


def origin_of(model: Any) -> Origin | None:
    """None for random weights, although their config may bear a checkpoint's name."""
    if "moe_origin" in vars(model):
        return model.moe_origin
    return _named_origin(model) if was_loaded(model) else None


@contextmanager
def _reading(base: Origin) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise MissingBaseError(f"its base, {base}, cannot be read ({error})") from error


def folder_of_base(origin: Origin) -> Path:
    with _reading(origin):
        return snapshot_of(origin).folder


def folder_of_tokenizer(model: PreTrainedModel) -> Path | None:
    """Where the model's config came from. An upcycled model has no base, and still has the dense model's tokenizer."""
    if (origin := origin_of(model) or (_named_origin(model) if model.name_or_path else None)) is None:
        return None
    for find in (snapshot_of, cached_snapshot):
        with suppress(OSError):
            return find(origin).folder
    return None


def _named_origin(model: PreTrainedModel) -> Origin:
    """transformers does not tell which commit it has loaded, but leaves that in its cache."""
    origin = Origin.at(model.name_or_path, loaded_revision(model.config))
    with suppress(OSError):
        return cached_snapshot(origin).origin
    return origin


class Base:
    """The checkpoint at a model's origin. The model is of the class that it names, or that class's language model."""

    def __init__(self, snapshot: Snapshot, model: PreTrainedModel) -> None:
        self.folder, self.config = snapshot.folder, read_config(snapshot.folder)
        self.files, self.whole = WeightFiles(snapshot), skeleton(None, self.config)
        self.is_larger = type(self.config) is not type(model.config)
        self.prefixes = _prefixes_in(self.whole, model) if self.is_larger else {}

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Base | None":
        """None also for a model with a head for another task, of which the checkpoint says nothing."""
        if (origin := origin_of(model)) is None:
            return None
        with _reading(origin):
            base = cls(snapshot_of(origin), model)
        is_its_language_model = bool(base.prefixes) and model.get_output_embeddings() is not None
        return base if is_its_language_model or isinstance(model, type(base.whole)) else None

    def renamed(self, key: str) -> str:
        """One of the model's keys, as the whole class has it."""
        return with_prefixes(key, self.prefixes)


def _prefixes_in(whole: PreTrainedModel, part: PreTrainedModel) -> dict[str, str]:
    """What a multimodal model calls the children of its language model, such as "model.": "model.language_model."."""

    def name_in(model: nn.Module, wanted: nn.Module | None) -> str | None:
        return next((name for name, module in model.named_modules() if module is wanted), None)

    decoder = getattr(part, "model", part.base_model)
    twin = next(
        (
            each
            for each in whole.modules()
            if each is not whole and isinstance(decoder, type(each)) and isinstance(each, PreTrainedModel)
        ),
        None,
    )
    pairs = ((decoder, twin), (part.get_output_embeddings(), whole.get_output_embeddings()))
    names = [(name_in(part, own), name_in(whole, theirs)) for own, theirs in pairs]
    return {f"{own}.": f"{theirs}." for own, theirs in names if own and theirs and twin is not None}


def check_engine_can_follow(model: Any) -> None:
    """TRL starts vLLM on the base's own files, and then sends it our plain weights."""
    if (origin := origin_of(unwrapped(model))) is None:
        return
    if stored_schemes(snapshot_of(origin).folder, origin.name):
        raise ValueError(
            f"use_vllm=True would start vLLM on the quantised files of {origin.name}, whose scales do not fit the "
            "plain weights that it is sent. Set use_vllm=False, or train a 16-bit copy from hf.save_pretrained"
        )
