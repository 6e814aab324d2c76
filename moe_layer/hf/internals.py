"""The only file that touches transformers' private API."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping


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
    model._weight_conversions = []


def initialise_module(model: PreTrainedModel, module: nn.Module) -> None:
    model._init_weights(module)


def build(model_class: Any, config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """Like `AutoModel.from_config`, for any model class."""
    if issubclass(model_class, PreTrainedModel):
        return model_class._from_config(config, **options)
    return model_class.from_config(config, trust_remote_code=False, **options)


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def loaded_revision(config: PreTrainedConfig) -> str | None:
    return getattr(config, "_commit_hash", None)


def may_go_unused(model: PreTrainedModel, stored_key: str) -> bool:
    """True for weights that checkpoints hold and the class has no use for, such as multi-token prediction."""
    patterns = (r"rotary_emb\.inv_freq", *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, stored_key) for pattern in patterns)


class Destination(NamedTuple):
    """Where a stored tensor belongs in the state dict."""

    key: str
    expert: int | None = None  # set if the stored tensor is a single expert's
    part: int = 0  # 1 for an up projection that is stored apart from its gate
    parts: int = 1


def stored_form(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` under the keys and in the shapes of the family's published checkpoints."""
    conversions, model._weight_conversions = getattr(model, "_weight_conversions", None), None
    try:
        return loading.revert_weight_conversion(model, state)
    finally:
        model._weight_conversions = conversions


def destinations(model: PreTrainedModel, stored_keys: Iterable[str]) -> dict[str, Destination]:
    """Follows transformers' renaming and merging rules without touching a tensor."""
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    found = {}
    for stored in stored_keys:
        key, pattern = loading.rename_source_key(stored, renamings, converters, prefix, state)
        if stored in state or key not in state:
            found[stored] = Destination(stored)
        elif pattern is None:
            found[stored] = Destination(key)
        else:
            converter, expert = converter_of[pattern], re.search(r"experts\.(\d+)\.", stored)
            steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
            if expert is None or steps not in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)]):
                raise ValueError(
                    f"{stored} needs a conversion that moe_layer.hf cannot do piece by piece ({converter.operations}): "
                    "use transformers' own from_pretrained and save_pretrained, with hf.swap"
                )
            parts = converter.source_patterns
            found[stored] = Destination(key, int(expert[1]), parts.index(pattern), len(parts))
    return found
