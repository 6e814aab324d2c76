"""From a config to a swapped, sharded model whose tensors wait to be filled."""

import copy
import inspect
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
from moe_layer.lora.updates import factor_keys, find_updates
from moe_layer.parallel import global_state_dict, local_part, materialize, parallelize

_SHARDING_OPTIONS = tuple(
    name for name in inspect.signature(parallelize).parameters if name not in ("model", "ep_size", "init_weights")
)


class Share(NamedTuple):
    """What this rank holds of one tensor."""

    local: Tensor  # the model's own memory
    box: Box
    shape: torch.Size  # of the whole


def shares(model: nn.Module) -> dict[str, Share]:
    found = {}
    for key, tensor in global_state_dict(model).items():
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


def language_model_class(config: PreTrainedConfig) -> type:
    """Some multimodal families have no class for their language model alone."""
    alone = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForCausalLM if alone else AutoModelForImageTextToText


def split_options(options: dict[str, Any], ep_size: int | None) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those of `swap` and those of `parallelize`."""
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
) -> None:
    """Shards a swapped skeleton, and gives it memory. `device` is the default for an unsharded one."""
    if ep_size is None:
        materialize(model, sharding.get("device") or device, init_weights=init_weights)
        return
    # Some routers are built in fp32 whatever the model's dtype, and FSDP2 wants one dtype in a layer.
    dtype = model.dtype
    factors = set(factor_keys(find_updates(model)))
    for key, parameter in model.named_parameters():
        if key not in factors and parameter.is_floating_point():
            parameter.data = parameter.data.to(dtype)
    parallelize(model, ep_size=ep_size, init_weights=init_weights, **sharding)
