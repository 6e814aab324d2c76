"""From a config to a swapped, sharded model whose tensors wait to be filled."""

import copy
import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)

from moe_layer.core.boxes import Box
from moe_layer.core.checks import require, require_one_of
from moe_layer.hf.internals import build
from moe_layer.hf.modeling.families import CONFIG_FIELDS
from moe_layer.hf.weights.stored.configs import CannotHoldError
from moe_layer.lora.peft_layers import plain_key
from moe_layer.lora.updates import factor_keys, find_updates
from moe_layer.nn.packed import float_dtype
from moe_layer.parallel import global_state_dict, local_part, materialize, parallelize

_SHARDING_OPTIONS = tuple(
    name for name in inspect.signature(parallelize).parameters if name not in ("model", "ep_size", "init_weights")
)


class Share(NamedTuple):
    """What this rank holds of one tensor."""

    local: Tensor  # the model's own memory
    box: Box
    shape: torch.Size  # of the whole


def shares(model: nn.Module, state: dict[str, Tensor] | None = None) -> dict[str, Share]:
    """By state-dict key. `state` stands in for the model's own tensors."""
    found = {}
    for key, tensor in (global_state_dict(model) if state is None else state).items():
        local, region = local_part(tensor)
        found[key] = Share(local, Box(tuple(range(axis.start, axis.stop) for axis in region)), tensor.shape)
    return found


def skeleton(model_class: type | None, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """A stock model on the meta device, with its own copy of `config`. The class defaults to the one named there."""
    if model_class is None:
        named = getattr(transformers, (config.architectures or ["None"])[0], None)
        model_class = named if getattr(named, "config_class", None) is type(config) else AutoModelForCausalLM
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)  # it describes the files, and nothing that is written from here
    with torch.device("meta"):
        return build(model_class, config, **{k: v for k, v in options.items() if v is not None})


def stock_class(module: nn.Module, ours: type | None = None) -> type:
    """The module's class without what FSDP2 or we have mixed in. `ours` is a class of ours that may be the answer."""
    is_mixed_in = ("moe_layer.", "torch.distributed.")
    return next(each for each in type(module).__mro__ if each is ours or not each.__module__.startswith(is_mixed_in))


def stock_twin(model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    """A skeleton of the model's stock class. It is in bf16, and so shows what that class always builds in fp32."""
    try:
        return skeleton(stock_class(model), config, attn_implementation="eager", dtype=torch.bfloat16)
    except TypeError as error:
        raise CannotHoldError(f"{type(model).__name__} cannot be built from its config alone ({error})") from error


def untie(config: PreTrainedConfig) -> PreTrainedConfig:
    """A copy of `config` in which the head has a matrix of its own."""
    config = copy.deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


def language_model_class(config: PreTrainedConfig) -> type:
    """The auto class that predicts text. Some multimodal families have none for their language model alone."""
    alone = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForCausalLM if alone else AutoModelForImageTextToText


def split_options(options: dict[str, Any], ep_size: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits keywords into those of `swap` and those of `parallelize`."""
    for name, value in options.items():
        require_one_of("an option", name, (*CONFIG_FIELDS, *_SHARDING_OPTIONS))
        if ep_size is None and name in _SHARDING_OPTIONS and name != "device":
            require(not value, name, "left out without ep_size, because it is an option of parallelize", value)
    layer_options = {name: value for name, value in options.items() if name in CONFIG_FIELDS}
    return layer_options, {name: value for name, value in options.items() if name not in layer_options}


def allocate(
    model: PreTrainedModel,
    ep_size: int | None,
    sharding: dict[str, Any],
    device: torch.device,
    *,
    init_weights: bool = False,
    unrounded: Collection[str] = (),
) -> None:
    """Shards a swapped skeleton, and gives it memory. `device` is the default for an unsharded one.

    Some routers are built in fp32 whatever the model's dtype. Frozen ones take that dtype, unless they are `unrounded`.
    """
    if ep_size is None:
        materialize(model, sharding.get("device") or device, init_weights=init_weights)
        return
    dtype, factors = float_dtype(model), set(factor_keys(find_updates(model)))
    for key, parameter in model.named_parameters():
        stays = parameter.requires_grad or key in factors or plain_key(key) in unrounded
        if parameter.dtype == torch.float32 and not stays:
            parameter.data = parameter.data.to(dtype)
    parallelize(model, ep_size=ep_size, init_weights=init_weights, **sharding)
