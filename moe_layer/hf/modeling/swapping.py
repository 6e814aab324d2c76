"""`swap`: every MoE block of a transformers model becomes our layer."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel

from moe_layer.core.checks import require, require_one_of
from moe_layer.hf.internals import recorded_logits_index
from moe_layer.hf.modeling.blocks import SwappedBlock, adopt
from moe_layer.hf.modeling.describe import routing_fields, stored_fields
from moe_layer.hf.modeling.families import CONFIG_FIELDS, Family, family_of
from moe_layer.hf.modeling.masks import connect_mask
from moe_layer.hf.modeling.training import prepare_for_training
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.layer import MoELayer

Model = TypeVar("Model", bound=nn.Module)


class _Plan(NamedTuple):
    block: nn.Module
    owner: PreTrainedModel | None
    family: Family
    config: MoEConfig


def swap(model: Model, **overrides: Any) -> Model:
    """Turns each MoE block into a `MoELayer` on the same Parameter objects, in place, and returns `model`.

    Keywords override `MoEConfig` fields; without any, no output and no gradient changes. Those that the model's
    config can hold, such as `top_k`, are written to it too. If any block cannot be swapped, none is.
    """
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    for key in overrides:
        require_one_of("a keyword of swap", key, CONFIG_FIELDS)
    plans = [
        _plan(name or type(module).__name__, module, owner, family, overrides)
        for name, module, owner in modules_with_owners(model)
        if (family := family_of(module)) is not None and not isinstance(module, MoELayer)
    ]
    _check_complete(model, [plan.block for plan in plans])

    for block, owner, family, config in plans:
        jitter = getattr(block, family.input_jitter) if family.input_jitter and "jitter" not in overrides else 0.0
        adopt(block, family, config, recorded_logits_index(owner, getattr(block, family.router)), jitter)
        for key, attribute in family.config_attributes.items():
            if key in overrides and owner is not None:
                setattr(owner.config, attribute, _as_stored(config, key))
    for owner in {plan.owner for plan in plans} - {None}:
        connect_mask(owner)  # type: ignore[arg-type]
    prepare_for_training(model)
    return model


def modules_with_owners(
    module: nn.Module, name: str = "", owner: PreTrainedModel | None = None
) -> Iterator[tuple[str, nn.Module, PreTrainedModel | None]]:
    """Every module with its name and the innermost transformers model that holds it."""
    owner = module if isinstance(module, PreTrainedModel) else owner
    yield name, module, owner
    for child_name, child in module.named_children():
        yield from modules_with_owners(child, f"{name}.{child_name}" if name else child_name, owner)


def _plan(name: str, block: Any, owner: PreTrainedModel | None, family: Family, overrides: dict[str, Any]) -> _Plan:
    stored = stored_fields(name, block, family)
    for key in sorted(stored.keys() & overrides.keys()):
        require(overrides[key] == stored[key], key, f"{stored[key]!r}, as the model was built", overrides[key])
    model_config = getattr(block.experts, "config", None) if owner is None else owner.config
    defaults = {
        "skip_padding": False,  # stock blocks give padding an output too
        "init_std": getattr(model_config, "initializer_range", None) or MoEConfig.init_std,
    }
    fields = {**defaults, **routing_fields(name, block, family, model_config), **stored, **overrides}
    return _Plan(block, owner, family, MoEConfig(**fields))


def _as_stored(config: MoEConfig, key: str) -> Any:
    """transformers checks its config's types."""
    if key == "top_groups":
        return config.top_groups or config.num_groups
    return float(config.routing_scale) if key == "routing_scale" else getattr(config, key)


def _check_complete(model: nn.Module, blocks: list[nn.Module]) -> None:
    unknown = {
        type(module).__name__
        for module in model.modules()
        if isinstance(getattr(module, "experts", None), nn.Module)
        and not isinstance(module, MoELayer)
        and family_of(module) is None
    }
    if unknown:
        raise ValueError(
            f"cannot swap {', '.join(sorted(unknown))}: no family describes it. Add one with hf.register_family, or "
            'load the model with experts_implementation="moe_layer" instead of swapping it'
        )
    if any(isinstance(module, SwappedBlock) for module in model.modules()):
        raise ValueError(f"nothing to swap: this {type(model).__name__} is already swapped")
    if not blocks:
        raise ValueError(f"nothing to swap: {type(model).__name__} has no MoE block. For a dense model use hf.upcycle")
