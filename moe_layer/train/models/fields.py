"""Applies `model.config` to a transformers config."""

import copy
from typing import Any


def with_trained_fields(config: Any, fields: dict[str, Any]) -> Any:
    """Changes the language model's config within a multimodal one. What is not set of its RoPE stays as it is."""
    text = config.get_text_config()
    if isinstance(rope := fields.get("rope_parameters"), dict):
        fields = fields | {"rope_parameters": _merged(getattr(text, "rope_parameters", None) or {}, rope)}
    if (changed := with_fields(text, fields, derive=False)) is text or text is config:
        return config if changed is text else changed
    (name,) = (name for name in config.sub_configs if getattr(config, name) is text)
    setattr(config, name, changed)
    return config


def _merged(rope: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Some families have one set of parameters for each type of layer."""
    layer_types = [key for key, value in rope.items() if isinstance(value, dict)]
    if layer_types and not changes.keys() <= set(layer_types):
        raise ValueError(
            f"this family has a RoPE for each type of layer: set model.config.rope_parameters.TYPE.KEY, with TYPE out "
            f"of {', '.join(layer_types)}"
        )
    if layer_types:
        return rope | {key: _merged(rope[key], value) for key, value in changes.items()}
    merged = rope | changes
    merged["rope_type"] = changes.get("rope_type") or changes.get("type") or rope.get("rope_type", "default")
    if merged["rope_type"] == "default" and "factor" in changes:
        raise ValueError("model.config.rope_parameters.factor does nothing without a rope_type, such as yarn")
    return merged | ({"type": merged["rope_type"]} if "type" in merged else {})


def with_fields(config: Any, fields: dict[str, Any], *, derive: bool) -> Any:
    """The text config with `fields` set. With `derive`, what follows from them, as layer types do, is made anew."""
    if not fields:
        return config
    text = config.get_text_config()
    given = {text.attribute_map.get(key, key): value for key, value in copy.deepcopy(fields).items()}
    kept = {} if derive else text.to_dict()
    if "num_hidden_layers" in given:
        per_layer = ("layer_types", "mlp_layer_types", "no_rope_layers", "moe_layers")
        kept = {key: value for key, value in kept.items() if key not in per_layer}
    try:
        built = type(text)(**kept | given)
    except Exception as error:  # transformers' validation has exceptions of its own
        raise ValueError(f"model.config does not fit {type(text).__name__}: {error}") from error
    for key in fields:
        # A constructor consumes the keywords that it knows, and keeps any other. Models read head_dim if it is there.
        if key != "head_dim" and key in vars(built) and not hasattr(text, key):
            raise ValueError(f"there is no setting model.config.{key}: {type(text).__name__} has no such field")
    return built
