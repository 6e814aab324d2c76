"""Stops a LoRA run whose targets name the experts' projections but miss the experts.

Experts are stacked in two tensors, so there is no `gate_proj` module for PEFT to find. It translates the usual
names for some families. For the others it adapts whatever else matches, and says nothing.
"""

import re
import weakref
from typing import Any

import torch
from torch import nn

from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.fsdp import unsharded_additions

_USUAL_NAMES = {
    "gate_up_proj": ("gate_up_proj", "gate_proj", "up_proj", "w1", "w3", "input_linear"),
    "down_proj": ("down_proj", "w2", "output_linear"),
}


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
    if ours:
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
