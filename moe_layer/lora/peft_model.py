"""A `PeftModel` saves, restores, disables and merges only its own layers. These methods include the experts."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from moe_layer.core.checks import require
from moe_layer.core.types import PLAIN
from moe_layer.lora import files
from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.lora import ExpertLora
from moe_layer.parallel.placement import is_split


def include_experts(model: Any) -> None:
    if is_peft_model(model):
        for method in (save_pretrained, load_adapter, disable_adapter, merge_and_unload, unload):
            setattr(model, method.__name__, partial(method, model))


def save_pretrained(model: Any, save_directory: str, *_: Any, is_main_process: bool = True, **__: Any) -> None:
    if is_main_process or is_split(model):
        files.save_adapter(model, save_directory)


def load_adapter(model: Any, model_id: str, adapter_name: str, *_: Any, **__: Any) -> None:
    only = model.active_adapter
    require(adapter_name == only, "adapter_name", f"{only!r}, as the experts hold one adapter", adapter_name)
    inner = model.get_base_model()
    files.fill_adapters(inner, files.read_adapter(inner, model_id))


@contextmanager
def disable_adapter(model: Any) -> Iterator[None]:
    before = {module: module.enabled for module in model.modules() if isinstance(module, ExpertLora)}
    with type(model).disable_adapter(model):
        try:
            for module in before:
                module.enabled = False
            yield
        finally:
            for module, was_enabled in before.items():
                module.enabled = was_enabled


@torch.no_grad()
def merge_and_unload(model: Any, *args: Any, **kwargs: Any) -> Any:
    stacks = [experts for _, experts in routed_experts(model)]
    if is_split(model) or any(experts.weight_format != PLAIN for experts in stacks):
        raise ValueError(
            "sharded or quantised experts cannot be merged in place: moe_layer.hf.save_pretrained writes merged weights"
        )
    base = model.base_model.merge_and_unload(*args, **kwargs)
    for experts in stacks:
        if (lora := experts.lora) is not None:
            factors = (lora.up_a, lora.up_b), (lora.down_a, lora.down_b)
            for name, (a, b) in zip(experts.matrix_names, factors, strict=True):
                stack = getattr(experts, name)
                for weight, own_a, own_b in zip(stack.mT if experts.config.transposed else stack, a, b, strict=True):
                    weight += lora.alpha / lora.rank * own_b @ own_a  # one expert at a time is wide in memory
            experts.lora = None
    return base


def unload(model: Any) -> Any:
    for _, experts in routed_experts(model):
        experts.lora = None
    return model.base_model.unload()
