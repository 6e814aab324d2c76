"""Reads a published config.json, and writes it again with what training changed, in each spelling that it has."""

import copy
import json
from pathlib import Path
from typing import Any

from transformers import CONFIG_MAPPING, AutoConfig, GenerationConfig, PreTrainedConfig
from transformers.utils import CONFIG_NAME, GENERATION_CONFIG_NAME

from moe_layer.hf.weights.stored.tensor_files import read_json

OWN_MODEL_TYPE = "moe_layer"  # of a model that plain transformers cannot run. See `native`
_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}  # published with remote code, which we never run
_NOT_SETTINGS = {"_name_or_path", "architectures", "transformers_version", "quantization_config"}
_NOT_SETTINGS |= {"use_cache", "router_aux_loss_coef"}  # trainers and `swap` switch these off while they train
_ROPE_AT_TOP = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")


class CannotHoldError(ValueError):
    """The family's published files have no place for something that decides the model's outputs."""


def read_config(folder: Path) -> PreTrainedConfig:
    if not (folder / CONFIG_NAME).is_file():
        raise FileNotFoundError(f"{folder} has no {CONFIG_NAME}")
    written = read_json(folder / CONFIG_NAME)
    if (model_type := written.get("model_type")) in (*_SAME_ARCHITECTURE, OWN_MODEL_TYPE):
        return _parsed(written)
    if model_type is not None and model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"the installed transformers has no model_type {model_type!r}, and moe_layer runs no remote code: see "
            "whether a newer transformers has it"
        )
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    """A config's fields as JSON values, without those that only describe its files or serve a trainer."""

    def cleaned(fields: dict[str, Any]) -> dict[str, Any]:
        left_out = _NOT_SETTINGS | {"type"} if "rope_type" in fields else _NOT_SETTINGS  # its older name
        kept = {key: value for key, value in fields.items() if key not in left_out}
        return {key: cleaned(value) if isinstance(value, dict) else value for key, value in kept.items()}

    return cleaned(json.loads(config.to_json_string(use_diff=False)))


def changed_config(written: dict[str, Any], old: PreTrainedConfig, new: PreTrainedConfig) -> dict[str, Any]:
    """`written`, from which `old` was read, with what `new` changes. transformers would respell its keys."""
    changed = copy.deepcopy(written)
    _apply_changes(changed, old, new)
    if (model_type := written.get("model_type")) in _SAME_ARCHITECTURE:  # or transformers would not find the experts
        changed["model_type"] = _SAME_ARCHITECTURE[model_type]
    if changed != written:
        wanted, got = (settings_of(each.get_text_config()) for each in (type(new)(**new.to_dict()), _parsed(changed)))
        before = settings_of(old.get_text_config())
        for key, value in wanted.items():
            if key != "dtype" and before.get(key) != value != got.get(key):
                raise CannotHoldError(
                    f"the base's {CONFIG_NAME} cannot hold {key}={value}, and would give {got.get(key)}"
                )
    return changed


def write_generation_config(folder: Path, config: GenerationConfig, implied: GenerationConfig | None) -> None:
    """Edits the base's file, if `folder` has it. `implied` is what the base gives without one."""
    path = folder / GENERATION_CONFIG_NAME
    old = GenerationConfig.from_pretrained(folder) if path.is_file() else implied
    before, after = (json.loads("{}" if each is None else each.to_json_string()) for each in (old, config))
    changed = {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}
    changed -= {"transformers_version"}
    if path.is_file():
        written = read_json(path) | {key: after.get(key) for key in changed}
        write_json(path, {key: value for key, value in written.items() if key in after or key not in changed})
    elif changed or old is None:
        config.to_json_file(path)  # its own save_pretrained refuses settings that generate merely ignores


def write_json(path: Path, fields: dict[str, Any]) -> None:
    """A file that says the same already keeps its bytes."""
    if not path.is_file() or read_json(path) != fields:
        path.write_text(json.dumps(fields, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _parsed(written: dict[str, Any]) -> PreTrainedConfig:
    fields = copy.deepcopy(written)
    model_type = fields.pop(OWN_MODEL_TYPE, fields)["model_type"]
    if model_type in _SAME_ARCHITECTURE:
        model_type = _SAME_ARCHITECTURE[model_type]
        fields.pop("auto_map", None)
    return CONFIG_MAPPING[model_type].from_dict(fields | {"model_type": model_type})


def _apply_changes(written: dict[str, Any], old: PreTrainedConfig, new: PreTrainedConfig) -> None:
    written.pop("quantization_config", None)
    written.pop("expert_dtype", None)  # DeepSeek-V4's word for the format of its experts
    before = settings_of(old)
    aliases = {"torch_dtype": "dtype", **new.attribute_map}
    for key, value in settings_of(new).items():
        if key in new.sub_configs and isinstance(inner := written.get(key), dict):
            # Some multimodal configs repeat their language model's settings at the top.
            is_text = getattr(new, key) is new.get_text_config()
            repeated = [name for name in inner if is_text and name in written and written[name] == inner[name]]
            _apply_changes(inner, getattr(old, key), getattr(new, key))
            written.update({name: inner[name] for name in repeated if name in inner})
        elif key == "rope_parameters" and value != before.get(key):
            _respell_rope(written, value or {})
        elif value != before.get(key):
            spellings = [alias for alias, name in aliases.items() if name == key and alias in written]
            written.update(dict.fromkeys([key, *spellings], value))


def _respell_rope(written: dict[str, Any], rope: dict[str, Any]) -> None:
    """Before transformers 5 a config had `rope_theta` and `rope_scaling`. The latter wins over `rope_parameters`."""
    is_old_style = "rope_scaling" in written or "rope_theta" in written
    written["rope_parameters"] = rope
    if any(isinstance(value, dict) for value in rope.values()):  # one for each type of layer, with no older spelling
        written.pop("rope_scaling", None)
        return
    written.update({key: rope[key] for key in _ROPE_AT_TOP if key in written and key in rope})
    if is_old_style:
        scaling = {key: value for key, value in rope.items() if key not in ("rope_theta", "partial_rotary_factor")}
        if "type" in (written.get("rope_scaling") or {}):
            scaling["type"] = rope.get("rope_type")
        written.update({key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope})
        written["rope_scaling"] = None if scaling.keys() <= {"type", "rope_type"} else scaling
