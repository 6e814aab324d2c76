"""`add_lora` and `load_adapter`: freeze a model, and give its routed experts and other layers adapters."""

import math
import os
from collections.abc import Collection
from typing import Any, TypeVar

import torch
from torch import nn

from moe_layer.core.checks import require, require_int
from moe_layer.core.precision import accumulation_dtype
from moe_layer.core.types import PLAIN
from moe_layer.lora.files import fill_adapters, read_adapter, settings_of
from moe_layer.lora.peft_layers import adapt_layers, has_peft_adapters, unwrapped
from moe_layer.lora.peft_model import include_experts
from moe_layer.lora.sharding import check_within_blocks, shard_adapters
from moe_layer.lora.targets import ALL_LINEAR, find_targets
from moe_layer.lora.updates import has_own_adapters
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.lora import ExpertLora, RouterLora
from moe_layer.nn.packed import float_dtype
from moe_layer.parallel.groups import fsdp_has_run
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.ranks import failing_together

Model = TypeVar("Model", bound=nn.Module)


def add_lora(
    model: Model,
    rank: int = 16,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    modules: Collection[str] = (),
    experts: bool = True,
) -> Model:
    """Adds a trainable low-rank update to every routed expert, in place, and returns `model`. Outputs do not change.

    Everything else is frozen, except in a model that PEFT has prepared, where what trains goes on training. The
    adapters are fp32 beside 16-bit weights. Their values depend on the last `torch.manual_seed`, and not on the layout.
    Call it before building the optimizer.

    Args:
        alpha: the update is (alpha / rank) · B · A. By default alpha is the rank.
        dropout: on the adapters' inputs, in training.
        modules: also gives LoRA, with the same settings, to the linear layers that have or lie under one of these
            names, as in ["q_proj", "v_proj"] or ["self_attn"]. "all-linear" is all of them but the head. "router",
            "embed_tokens" and "lm_head" adapt those too.
        experts: False leaves the routed experts frozen, and adapts `modules` alone.
    """
    modules = [ALL_LINEAR] if modules == ALL_LINEAR else modules
    check_settings(rank, alpha, dropout, modules)
    require(isinstance(experts, bool), "experts", "True or False", experts)
    require(experts or bool(modules), "modules", 'given with experts=False, as in ["self_attn"]', modules)
    alpha = rank if alpha is None else alpha
    stacks = _checked_stacks(model, experts)
    if modules and has_peft_adapters(model):
        raise ValueError("modules needs a model that has no PEFT adapter yet: name them in its LoraConfig instead")
    targets = find_targets(model, modules)
    if is_split(model):
        check_within_blocks(model, [*targets.layers, *targets.routers])

    if targets.layers:
        adapt_layers(model, targets.layers, rank=rank, alpha=alpha, dropout=dropout)
    elif not has_peft_adapters(model):
        model.requires_grad_(False)
    for number, name in enumerate(targets.routers):
        router: Any = model.get_submodule(name)
        seed = (torch.initial_seed(), len(stacks) + number)
        router.lora = RouterLora(router.weight, rank=rank, alpha=alpha, dropout=dropout, seed=seed)
        router.lora.train(router.training)
    if modules and is_split(model):
        shard_adapters(model)
    for number, stack in enumerate(stacks if experts else ()):
        stack.requires_grad_(False)
        lora = ExpertLora(
            stack.config,
            rank=rank,
            alpha=alpha,
            dropout=dropout,
            seed=(torch.initial_seed(), number),
            device=stack.down_proj.device,
            dtype=accumulation_dtype(stack.down_proj.dtype if stack.weight_format == PLAIN else float_dtype(model)),
        )
        stack.placement.place(lora)
        stack.lora = lora.train(stack.training)
    for parameter in model.parameters():
        if not parameter.requires_grad:
            parameter.grad = None  # an optimizer steps whatever has a gradient
    include_experts(model)
    return model


def load_adapter(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Loads a PEFT adapter into `model`, ready to train on, and returns `model`. Call it on every rank.

    A model without adapters gets them from `add_lora`. One that has them keeps its settings: its rank may be higher
    than the stored one, and B is rescaled to its alpha. If the adapter does not fit, nothing changes.
    """
    inner = unwrapped(model)
    if any(parameter.is_meta for parameter in inner.parameters()):
        raise ValueError("the model is on the meta device: load its weights before its adapter")
    with failing_together(is_split(inner)):
        stored = read_adapter(inner, folder)
    settings = settings_of(stored)
    if has_peft_adapters(inner):
        settings["modules"] = ()
    if not has_own_adapters(inner) and (settings["experts"] or settings["modules"]):
        add_lora(model, **settings)
    fill_adapters(inner, stored)
    return model


def check_settings(rank: Any, alpha: Any, dropout: Any, modules: Any, prefix: str = "") -> None:
    def is_number(value: Any) -> bool:
        return isinstance(value, int | float) and not isinstance(value, bool)

    require_int(f"{prefix}rank", rank, 1)
    require(alpha is None or (is_number(alpha) and 0 < alpha < math.inf), f"{prefix}alpha", "positive", alpha)
    require(is_number(dropout) and 0 <= dropout < 1, f"{prefix}dropout", "at least 0 and below 1", dropout)
    is_list = isinstance(modules, Collection) and not isinstance(modules, str)
    require(is_list and all(isinstance(name, str) for name in modules), f"{prefix}modules", "a list of names", modules)


def _checked_stacks(model: nn.Module, get_adapters: bool) -> list[Experts]:
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    stacks = dict(routed_experts(model))
    expected = "a module that holds a MoELayer (moe_layer.hf.swap puts them into a transformers model)"
    require(bool(stacks), "model", expected, type(model).__name__)
    for name, experts in stacks.items():
        if name.endswith("base_layer"):
            raise ValueError(
                "PEFT has adapted the routed experts already: leave them out of its target_parameters, and out of its "
                "target_modules, where gate_proj, up_proj and down_proj may stand for them"
            )
        if experts.lora is not None:
            raise ValueError("this model's experts have an adapter already")
        require(not (get_adapters and experts.config.fp8), "fp8", "False for experts that get an adapter", True)
        if not experts.placement.takes_additions:
            raise ValueError("DeepSpeed has fixed what trains: call add_lora before moe_layer.deepspeed.initialize")
    if fsdp_has_run(model):
        raise ValueError("FSDP2 fixes what trains at a model's first forward: call add_lora before it")
    return list(stacks.values())
