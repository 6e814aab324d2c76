"""Which published checkpoint a model's weights came from. Its exports take from there what it did not load."""

import json
import os
import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import AutoConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import CONFIG_NAME

from moe_layer.hf.internals import loaded_revision, was_loaded
from moe_layer.hf.weights.files import WeightFiles
from moe_layer.hf.weights.skeleton import skeleton
from moe_layer.hf.weights.tensor_files import read_json
from moe_layer.lora.peft_format import with_prefixes

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_NOT_SETTINGS = ("_name_or_path", "architectures", "transformers_version", "quantization_config")


@dataclass(frozen=True)
class Origin:
    name: str  # on the hub, or an absolute path
    revision: str | None = None

    @classmethod
    def at(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Origin":
        path = os.path.expanduser(name)
        return cls(os.path.abspath(path) if os.path.isdir(path) else str(name), revision)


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
    return Origin.at(model.name_or_path, loaded_revision(model.config)) if was_loaded(model) else None


class Base:
    """The checkpoint at a model's origin. The model is of the class that it names, or that class's language model."""

    def __init__(self, origin: Origin, model: PreTrainedModel) -> None:
        self.config = AutoConfig.from_pretrained(origin.name, revision=origin.revision, trust_remote_code=False)
        self.files, self.whole = WeightFiles(origin.name, origin.revision), skeleton(None, self.config)
        self.is_larger = type(self.config) is not type(model.config)
        self.prefixes = _prefixes_in(self.whole, model) if self.is_larger else {}

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Base | None":
        """None also for a model with a head for another task, of which the checkpoint says nothing."""
        if (origin := origin_of(model)) is None:
            return None
        try:
            base = cls(origin, model)
        except (OSError, ValueError) as error:  # no reason to lose what was trained
            warnings.warn(f"saving only what the model holds, as its base cannot be read: {error}", stacklevel=4)
            return None
        is_its_language_model = bool(base.prefixes) and model.get_output_embeddings() is not None
        return base if is_its_language_model or isinstance(model, type(base.whole)) else None

    def renamed(self, key: str) -> str:
        """One of the model's keys, as the whole class has it."""
        return with_prefixes(key, self.prefixes)

    def write_configs(self, folder: Path, config: PreTrainedConfig) -> None:
        """The base's own files, with what `config` changes. transformers would respell keys that other readers need."""
        written = read_json(str(self.files.find(CONFIG_NAME)))
        _apply_changes(written, self.config, config)
        (folder / CONFIG_NAME).write_text(json.dumps(written, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
        for name in _PROCESSOR_FILES:
            if path := self.files.find(name):
                shutil.copyfile(path, folder / name)


def _apply_changes(written: dict[str, Any], old: PreTrainedConfig, new: PreTrainedConfig) -> None:
    written.pop("quantization_config", None)
    before = json.loads(old.to_json_string(use_diff=False))
    aliases = {"torch_dtype": "dtype", **new.attribute_map}
    for key, value in json.loads(new.to_json_string(use_diff=False)).items():
        if key in new.sub_configs and isinstance(written.get(key), dict):
            _apply_changes(written[key], getattr(old, key), getattr(new, key))
        elif key not in _NOT_SETTINGS and value != before.get(key):
            spellings = [alias for alias, name in aliases.items() if name == key and alias in written]
            written.update(dict.fromkeys([key, *spellings], value))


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
