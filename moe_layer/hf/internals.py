"""transformers' private API for models and their experts."""

import re
from collections.abc import Callable
from typing import Any

import transformers.integrations.deepspeed as deepspeed_integration
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.output_capturing import _active_collector

from moe_layer.core.assignments import assigned
from moe_layer.core.private_api import private_api_of

ATTENTION_ATTRIBUTE = "_attn_implementation_internal"  # of a config
LOSS_ATTRIBUTE = "_loss_function"  # of a model
CHECKPOINTING_ATTRIBUTE = "gradient_checkpointing"  # of a layer


def gate_function_name(experts: Any) -> str | None:
    """The name of the function that replaces the usual `act_fn(gate) * up`, if one does."""
    if not hasattr(experts, "_apply_gate"):
        return None
    name = getattr(experts._apply_gate, "__qualname__", "a callable")
    return None if name == "_default_apply_gate" else name


def apply_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_of_row: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_of_row)


def recorded_logits_index(model: Any, router: nn.Module) -> int:
    """Where `output_router_logits` looks for the logits in the router's result."""
    recorders = (getattr(model, "_can_record_outputs", None) or {}).get("router_logits", [])
    for recorder in recorders if isinstance(recorders, list) else [recorders]:
        if isinstance(router, getattr(recorder, "target_class", None) or ()):
            return recorder.index
    return 0


def save_under_state_dict_keys(model: PreTrainedModel) -> None:
    """By default `save_pretrained` splits the experts under other keys, which `Trainer` skips when it resumes."""
    model._was_loaded, model._weight_conversions = was_loaded(model), []


def initialise_module(model: PreTrainedModel, module: nn.Module) -> None:
    model._init_weights(module)


def build(model_class: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """Like `AutoModel.from_config`, for any model class, and never partitioned by a `Trainer`'s ZeRO 3."""
    with assigned([(deepspeed_integration, "_hf_deepspeed_config_weak_ref", None)]):
        if issubclass(model_class, PreTrainedModel):
            return model_class._from_config(config, **options)
        return model_class.from_config(config, trust_remote_code=False, **options)


@private_api_of("transformers")
def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


@private_api_of("transformers")
def collected_outputs() -> dict[str, list[Any]]:
    """The lists to which the forward in progress adds router logits and the like, if it was asked for any."""
    return _active_collector.get() or {}


def collect_outputs_into(lists: dict[str, list[Any]]) -> Callable[[], None]:
    """Redirects transformers' recording hooks, also while they are traced. Returns what undoes that."""
    token = _active_collector.set(lists)
    return lambda: _active_collector.reset(token)


@private_api_of("transformers")
def uses_attention_interface(model: PreTrainedModel) -> bool:
    return model._can_set_attn_implementation()


def loaded_revision(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_commit_hash", None)


def was_loaded(model: PreTrainedModel) -> bool:
    """By transformers' own `from_pretrained`."""
    return bool(model.name_or_path) and vars(model).get(
        "_was_loaded", vars(model).get("_weight_conversions") is not None
    )


@private_api_of("transformers")
def may_go_unused(model: PreTrainedModel, stored_key: str) -> bool:
    """True for weights that checkpoints hold and the class has no use for, such as multi-token prediction."""
    patterns = (r"rotary_emb\.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, stored_key) for pattern in patterns)
