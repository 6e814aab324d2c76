"""`swap`: every MoE block of a transformers model gets our experts, and our router if its family has an entry."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from torch import nn
from transformers import PreTrainedModel

from moe_layer.core.checks import require, require_one_of
from moe_layer.hf.internals import recorded_logits_index
from moe_layer.hf.modeling.blocks import SwappedBlock, swap_block
from moe_layer.hf.modeling.describe import adopted_fields, routing_fields, stored_fields
from moe_layer.hf.modeling.experts import is_fused, is_on_interface, take_over
from moe_layer.hf.modeling.families import CONFIG_FIELDS, Family, family_of
from moe_layer.hf.modeling.masks import connect_masks
from moe_layer.hf.modeling.own_routers import connect_router, obstacle_to_balancing, routes_by_table
from moe_layer.hf.modeling.training import prepare_for_training
from moe_layer.nn.adopted import AdoptedExperts
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.experts import Experts
from moe_layer.nn.layer import MoELayer
from moe_layer.parallel.guards import is_partitioned

Model = TypeVar("Model", bound=nn.Module)

_BALANCING = ("aux_loss_weight", "aux_loss_scope", "z_loss_weight", "bias_update_rate", "selection_bias")
# What can be set without an entry: all that does not change how the router chooses.
_ADOPTED_OPTIONS = ("skip_padding", "capacity_factor", "init_std", "backend", "fp8", *_BALANCING)


class _Plan(NamedTuple):
    block: Any
    experts: Any
    owner: PreTrainedModel | None
    family: Family | None  # None: the experts are adopted, and the block stays as it is
    config: MoEConfig


def swap(model: Model, **overrides: Any) -> Model:
    """Puts our experts into each MoE block, on the same Parameter objects, in place, and returns `model`.

    A block of a family with an entry becomes a `MoELayer`, router and all. Any other keeps its own router.

    Keywords override `MoEConfig` fields; without any, no output and no gradient changes. Those that the model's
    config can hold, such as `top_k`, are written to it too. If any block cannot be swapped, none is.
    """
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    for key in overrides:
        require_one_of("a keyword of swap", key, CONFIG_FIELDS)
    if is_partitioned(model):
        raise ValueError("ZeRO 3 or FSDP 1 has partitioned this model's weights: load it with hf.from_pretrained")
    plans = {plan.block if plan.family else plan.experts: plan for plan in _plans(model, overrides)}.values()
    _check_complete(model, [plan.experts for plan in plans])

    for block, experts, owner, family, config in plans:
        if family is None:
            take_over(experts, config, adopted=True)
            connect_router(block, experts)
            continue
        model_config = _model_config(experts, owner)
        jitter = getattr(block, family.input_jitter) if family.input_jitter and "jitter" not in overrides else 0.0
        swap_block(block, family, config, recorded_logits_index(owner, getattr(block, family.router)), jitter)
        for key, attribute in family.config_attributes.items():
            if key in overrides and owner is not None:
                setattr(model_config, attribute, _as_stored(config, key))
    connect_masks(model)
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


def _plans(model: nn.Module, overrides: dict[str, Any]) -> Iterator[_Plan]:
    for name, block, owner in modules_with_owners(model):
        name = name or type(block).__name__
        if isinstance(block, MoELayer):
            continue
        if (family := family_of(block)) is not None:
            stored = stored_fields(name, block, family)
            experts = block.get_submodule("experts")
            routing = routing_fields(name, block, family, _model_config(experts, owner))
            yield _plan(block, experts, owner, family, routing | stored, stored, overrides)
            continue
        for experts in block.children():
            if is_on_interface(experts) and not isinstance(experts, Experts):
                if hasattr(block, "get_base_layer"):
                    raise ValueError(f"cannot swap {name}, which has adapters: call hf.swap before get_peft_model")
                stored = adopted_fields(name, block, experts)
                _check_needs_no_entry(block, stored, overrides)
                yield _adoption(block, experts, owner, stored, overrides)


def _adoption(
    block: nn.Module,
    experts: nn.Module,
    owner: PreTrainedModel | None,
    stored: dict[str, Any],
    overrides: dict[str, Any],
) -> _Plan:
    if routes_by_table(block):
        overrides = {key: value for key, value in overrides.items() if key not in _BALANCING}
    plan = _plan(block, experts, owner, None, stored, stored, overrides)
    if (obstacle := obstacle_to_balancing(block, plan.config)) is not None:
        raise ValueError(f"{obstacle}. Balance it another way, or add an entry with hf.register_family")
    return plan


def _plan(
    block: nn.Module,
    experts: nn.Module,
    owner: PreTrainedModel | None,
    family: Family | None,
    fields: dict[str, Any],
    stored: dict[str, Any],
    overrides: dict[str, Any],
) -> _Plan:
    for key in sorted(stored.keys() & overrides.keys()):
        require(overrides[key] == stored[key], key, f"{stored[key]!r}, as the model was built", overrides[key])
    if not is_fused(experts):
        require(not overrides.get("fp8"), "fp8", f"False for {type(experts).__name__}, which we run unfused", True)
    defaults: dict[str, Any] = {
        "skip_padding": False,  # stock blocks give padding an output too
        "init_std": getattr(_model_config(experts, owner), "initializer_range", None) or MoEConfig.init_std,
    }
    return _Plan(block, experts, owner, family, MoEConfig(**defaults | fields | overrides))


def _model_config(experts: nn.Module, owner: PreTrainedModel | None) -> Any:
    return getattr(experts, "config", None) or getattr(owner, "config", None)


def _check_needs_no_entry(block: nn.Module, stored: dict[str, Any], overrides: dict[str, Any]) -> None:
    name = type(block).__name__
    if "top_k" not in stored and "top_k" not in overrides:
        raise ValueError(f"cannot tell how many experts a token of {name} visits: pass that number as top_k")
    for key, value in overrides.items():
        if key not in (*_ADOPTED_OPTIONS, *stored, "top_k"):
            raise ValueError(
                f"{key}={value!r} needs our router, and {name} keeps its own, because no entry describes it. Leave "
                f"{key} out, or add an entry with hf.register_family"
            )


def _as_stored(config: MoEConfig, key: str) -> Any:
    """transformers checks its config's types."""
    if key == "top_groups":
        return config.top_groups or config.num_groups
    return float(config.routing_scale) if key == "routing_scale" else getattr(config, key)


def _check_complete(model: nn.Module, planned: list[nn.Module]) -> None:
    unknown = {
        type(module).__name__
        for module in model.modules()
        if isinstance(experts := getattr(module, "experts", None), nn.Module)
        and not isinstance(module, MoELayer)
        and not isinstance(experts, Experts)
        and experts not in planned
    }
    if any(isinstance(module, SwappedBlock | AdoptedExperts) for module in model.modules()):
        raise ValueError(f"nothing to swap: this {type(model).__name__} is already swapped")
    if unknown:
        raise ValueError(
            f"cannot swap {', '.join(sorted(unknown))}: its experts are not on transformers' experts interface, or "
            "are quantised, and no entry describes it (see hf.register_family)"
        )
    if not planned:
        raise ValueError(f"nothing to swap: {type(model).__name__} has no MoE block. For a dense model use hf.upcycle")
