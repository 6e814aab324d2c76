"""Lets a swapped model train in a script that knows nothing of it: `labels=`, `Trainer`, PEFT."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_layer.hf.internals import save_under_state_dict_keys
from moe_layer.hf.modeling.adapters import watch_adapters
from moe_layer.hf.modeling.blocks import SwappedBlock
from moe_layer.hf.modeling.towers import connect_towers
from moe_layer.nn.adopted import AdoptedExperts
from moe_layer.nn.balance import with_aux_loss
from moe_layer.nn.experts import routed_experts

_caller_adds_aux_loss = ContextVar("caller_adds_aux_loss", default=False)


def prepare_for_training(model: nn.Module) -> None:
    for holder in model.modules():
        if type(holder).__name__ == "DeepseekV4RMSNorm":
            holder.register_forward_hook(_in_the_inputs_dtype)
        if not isinstance(holder, PreTrainedModel) or not any(routed_experts(holder)):
            continue
        save_under_state_dict_keys(holder)
        watch_adapters(holder)
        connect_towers(holder)
        if not (blocks := [each for each in holder.modules() if isinstance(each, SwappedBlock | AdoptedExperts)]):
            continue
        config = blocks[-1].config  # the first layers may route by a table, and have no balancing
        if isinstance(blocks[-1], SwappedBlock) and hasattr(holder, "num_experts_per_tok"):
            holder.num_experts_per_tok = config.top_k  # transformers' auxiliary loss reads it
        if config.has_aux_loss and getattr(holder, "loss_type", None) is not None:
            holder.loss_function = _LossWithAux(holder.loss_function, blocks)
        if config.aux_loss_weight > 0:
            _silence_stock_aux_loss(holder)


def _in_the_inputs_dtype(norm: nn.Module, args: tuple[Tensor], output: Tensor) -> Tensor:
    """In transformers 5.17 this norm gives its weight's fp32, which the next layer of a 16-bit model cannot take."""
    return output.to(args[0].dtype)


@contextmanager
def aux_loss_is_the_callers() -> Iterator[None]:
    """Within the block, `labels=` gives the task's loss alone."""
    token = _caller_adds_aux_loss.set(True)
    try:
        yield
    finally:
        _caller_adds_aux_loss.reset(token)


def task_loss_holder(model: Any) -> tuple[Any, str]:
    """The object and the attribute that hold the model's loss function, before any auxiliary loss is added."""
    function = model.loss_function
    return function if isinstance(function, _LossWithAux) else model, "loss_function"


class _LossWithAux:
    """A model's loss function, followed by `with_aux_loss`. Not a forward hook, which PEFT would skip."""

    def __init__(self, loss_function: Callable[..., Tensor], blocks: Sequence[nn.Module]) -> None:
        self.loss_function = loss_function
        self.blocks = nn.ModuleList(blocks)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = self.loss_function(*args, **kwargs)
        if not loss.requires_grad or (not torch.compiler.is_compiling() and _caller_adds_aux_loss.get()):
            return loss
        weight: float | Tensor = 1.0
        if kwargs.get("num_items_in_batch") is not None:
            # The loss is already this micro-batch's share of the mean over a step's targets.
            labels = kwargs["labels"] if "labels" in kwargs else args[1]
            targets = labels[..., 1:] if kwargs.get("shift_labels") is None else kwargs["shift_labels"]
            count = (targets != kwargs.get("ignore_index", -100)).sum().to(loss.device)
            total = kwargs["num_items_in_batch"]
            weight = count / (total.to(loss.device) if isinstance(total, Tensor) else total)
        return with_aux_loss(loss, self.blocks, weight=weight)


def _silence_stock_aux_loss(model: PreTrainedModel) -> None:
    """transformers still reports its own loss, but adds none of it."""
    if hasattr(model, "router_aux_loss_coef"):
        model.router_aux_loss_coef = 0.0
    elif hasattr(getattr(model.config, "text_config", None), "router_aux_loss_coef"):
        model.config.text_config.router_aux_loss_coef = 0.0  # multimodal models read it from there on every call
