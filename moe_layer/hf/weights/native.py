"""The folder of a model that plain transformers cannot run, such as a Llama with layers that were placed by hand.

Its tensors have their state-dict keys. Its config.json has the model type "moe_layer", so that other readers refuse it,
and holds the true one beside each MoE layer's options. docs/transformers.md has the format.
"""

import dataclasses
import json
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel
from transformers.utils import CONFIG_NAME

from moe_layer.hf.modeling.blocks import SwappedBlock
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.modeling.training import prepare_for_training
from moe_layer.hf.weights.skeleton import stock_class, stock_twin
from moe_layer.hf.weights.stored.configs import OWN_MODEL_TYPE, CannotHoldError
from moe_layer.hf.weights.stored.tensor_files import read_json
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.layer import MoELayer, moe_layers

FORMAT = 1
_OF_THE_MACHINE = ("backend", "fp8")


def placed_by_hand(model: nn.Module) -> dict[str, MoELayer]:
    return {name: layer for name, layer in moe_layers(model) if not isinstance(layer, SwappedBlock)}


def layer_options(model: nn.Module) -> dict[str, dict[str, Any]]:
    """Each MoE layer's `MoEConfig` by the name of its experts, without what depends on the machine."""
    return {
        name.replace(".base_layer", ""): {
            key: value for key, value in dataclasses.asdict(experts.config).items() if key not in _OF_THE_MACHINE
        }
        for name, experts in routed_experts(model)
    }


def native_config(model: PreTrainedModel) -> dict[str, Any]:
    """What config.json will hold."""
    placed = {name: stock_class(layer, MoELayer).__name__ for name, layer in placed_by_hand(model).items()}
    own = {"format": FORMAT, "model_type": model.config.model_type, "experts": layer_options(model), "placed": placed}
    written = json.loads(model.config.to_json_string()) | {"architectures": [stock_class(model).__name__]}
    return written if _builds_its_own_layers(model) else written | {"model_type": OWN_MODEL_TYPE, OWN_MODEL_TYPE: own}


def _builds_its_own_layers(model: PreTrainedModel) -> bool:
    """Such a class is the user's, and its own `from_pretrained` loads the folder."""
    try:
        return any(moe_layers(stock_twin(model, model.config)))
    except CannotHoldError:
        return True


def native_description(folder: Path) -> dict[str, Any] | None:
    """None for a folder in its family's published layout."""
    written = read_json(path) if (path := folder / CONFIG_NAME).is_file() else {}
    if written.get("model_type") != OWN_MODEL_TYPE:
        return None
    if (version := written[OWN_MODEL_TYPE]["format"]) > FORMAT:
        raise ValueError(f"{folder} has format {version} and this moe_layer reads up to {FORMAT}: upgrade moe_layer")
    return written[OWN_MODEL_TYPE]


def restore_layers(model: PreTrainedModel, description: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Gives a stock skeleton the MoE layers that the saved model had, with `overrides` on their options."""
    options = dict(description["experts"])
    for name, kind in description["placed"].items():
        config = MoEConfig(**options.pop(f"{name}.experts") | overrides)
        if kind != MoELayer.__name__ or name not in dict(model.named_modules()):
            raise ValueError(
                f"the saved model has a {kind} at {name}, which only your own code can build: build the model as it "
                "was trained, and pass the saved tensors to its load_state_dict"
            )
        model.set_submodule(name, MoELayer(config, device="meta", dtype=model.dtype))
    if not options:
        return prepare_for_training(model)
    name, saved = next(iter(options.items()))
    usual = layer_options(swap(stock_twin(model, model.config)))[name]
    swap(model, **{key: value for key, value in saved.items() if value != usual.get(key)} | overrides)
