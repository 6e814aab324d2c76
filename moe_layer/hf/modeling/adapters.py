"""PEFT's configs on a swapped model: a sharded one gets our adapters, and targets that miss the experts are refused.

Experts are stacked in two tensors, so there is no `gate_proj` module for PEFT to find. It translates the usual
names for some families. For the others it adapts whatever else matches, and says nothing.
"""

import dataclasses
import math
import re
import weakref
from typing import Any

import torch
from torch import nn

from moe_layer.lora import add_lora
from moe_layer.lora.targets import ALL_LINEAR, find_targets
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.router import Router
from moe_layer.parallel.fsdp import unsharded_additions

_USUAL_NAMES = {
    "gate_up_proj": ("gate_up_proj", "gate_proj", "up_proj", "w1", "w3", "input_linear"),
    "down_proj": ("down_proj", "w2", "output_linear"),
}
# The fields of a LoraConfig that `add_lora_as_in` serves, or that change nothing.
_UNDERSTOOD = {
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "target_modules",
    "target_parameters",
    "exclude_modules",
}
_UNDERSTOOD |= {"layers_to_transform", "layers_pattern", "task_type", "base_model_name_or_path", "revision"}
_UNDERSTOOD |= {"inference_mode", "peft_version", "auto_mapping", "runtime_config"}


def add_lora_as_in(model: Any, config: Any) -> Any:
    """Gives a sharded or quantised model the adapters of a PEFT `LoraConfig`, and returns it.

    The model then saves its adapter alone, as a `PeftModel` does.
    """
    import peft
    from peft.tuners.tuners_utils import check_target_module_exists

    if type(config) is not peft.LoraConfig:
        raise ValueError(
            f"a sharded or quantised model takes a LoraConfig as peft_config, not a {type(config).__name__}"
        )
    usual = peft.LoraConfig()
    for name in {field.name for field in dataclasses.fields(usual)} - _UNDERSTOOD:
        if (value := getattr(config, name)) != getattr(usual, name) and (value or getattr(usual, name)):
            raise ValueError(f"a sharded or quantised model takes only plain LoRA: leave {name} out of its peft_config")
    if config.target_modules is None and not config.target_parameters:
        config = dataclasses.replace(config, target_modules=["q_proj", "v_proj"])
    parameters = tuple(f".{name}" for name in config.target_parameters or ())

    def is_target(name: str) -> bool:
        return bool(config.target_modules and check_target_module_exists(config, name))

    if config.target_modules == ALL_LINEAR:  # which for PEFT includes the experts
        config, named = dataclasses.replace(config, target_modules=".*"), find_targets(model, [ALL_LINEAR]).layers
    else:
        named = [name for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Embedding | Router)]
    modules = [name for name in named if is_target(name) or f".{name}.weight".endswith(parameters)]
    adapted = {
        f".{stack}.{matrix}".endswith(parameters) or any(is_target(f"{stack}.0.{name}") for name in _USUAL_NAMES[kind])
        for stack, experts in routed_experts(model)
        for matrix, kind in zip(experts.matrix_names, _USUAL_NAMES, strict=True)
    }
    if len(adapted) > 1:
        raise ValueError(
            "sharded or quantised experts get adapters on all their projections and in every layer, or on none"
        )
    alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
    add_lora(model, config.r, alpha=alpha, dropout=config.lora_dropout, modules=modules, experts=adapted.pop())
    model.saves_adapter_alone = True
    return model


def watch_adapters(model: Any) -> None:
    """PEFT bypasses the hooks of the model that it wraps, so ours goes on the models inside."""
    inner = [child for child in model.children() if any(routed_experts(child))]
    for child in inner:
        if not isinstance(child, nn.ModuleList):
            child.register_forward_pre_hook(_AdapterCheck(model))


class _AdapterCheck:
    def __init__(self, model: nn.Module) -> None:
        self.model = weakref.ref(model)  # a cycle would keep a deleted model's memory until the next collection
        self.passed: tuple[str, ...] = ()

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return _AdapterCheck, (self.model() or self,)

    def __call__(self, child: nn.Module, args: tuple[Any, ...]) -> None:
        model = self.model()
        adapters = getattr(model, "peft_config", None)
        if adapters and tuple(adapters) != self.passed and child.training and torch.is_grad_enabled():
            for adapter in adapters.values():
                _check_targets(model, adapter)
            self.passed = tuple(adapters)


@torch.compiler.disable
def _check_targets(model: Any, adapter: Any) -> None:
    if added := unsharded_additions(model):
        raise ValueError(
            f"{added[0]} was added after the model was sharded, so each rank would train a copy of its own. Call "
            "get_peft_model before parallelize, or pass lora={...} to hf.from_pretrained"
        )
    stacks = {name.replace(".base_layer", ""): experts for name, experts in routed_experts(model)}
    ours = [experts.lora for experts in stacks.values() if experts.lora is not None]
    if ours and not any(parameter.requires_grad for lora in ours for parameter in lora.parameters()):
        raise ValueError("PEFT has frozen the experts' adapters: call get_peft_model first, and add_lora on its result")
    if ours or getattr(model, "adapted_by_add_lora", False):
        return
    targets = getattr(adapter, "target_modules", None) or ()
    trained = [name for name, p in model.named_parameters() if p.requires_grad and ".experts." in name]
    trained += getattr(adapter, "target_parameters", None) or ()
    for tensor, projections in _USUAL_NAMES.items():
        named = [p for p in projections if any(_matches(targets, f"{stack}.0.{p}") for stack in stacks)]
        if named and not any(name.endswith(tensor) for name in trained):
            raise ValueError(
                f"the adapter's target_modules name {', '.join(named)}, but the routed experts keep these in one "
                f"stacked tensor, which PEFT did not adapt. To train them, call moe_layer.add_lora, or add "
                f"target_parameters=['experts.gate_up_proj', 'experts.down_proj'] to the LoraConfig. To leave them "
                f"frozen, give the modules that you mean by longer names, such as 'shared_expert.{named[0]}'"
            )


def _matches(targets: Any, module_name: str) -> bool:
    """By PEFT's rule: a string is a pattern, and a collection holds suffixes."""
    if isinstance(targets, str):
        return re.fullmatch(targets, module_name) is not None
    return any(module_name.endswith(f".{target}") for target in targets)
