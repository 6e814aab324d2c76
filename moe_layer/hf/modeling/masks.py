"""Carries the padding mask, and a replayed routing, to a model's MoE blocks, which transformers calls without them.

Each travels as a keyword argument, so activation checkpointing replays it with the rest of a layer's inputs,
however many forwards have run since.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_layer.core.checks import require
from moe_layer.core.tracing import call_with_temporary_assignments
from moe_layer.hf.modeling.mixing import mix_in
from moe_layer.nn.adopted import AdoptedExperts
from moe_layer.nn.layer import MoELayer
from moe_layer.nn.router import Router

# Multimodal models whose language model gets the attention's finished masks, and not the one for padding.
_EXPAND_THE_MASK = ("Gemma4Model", "InklingModel")


class _LendsMask(nn.Module):
    """Goes in front of a decoder layer's class."""

    moe_blocks: tuple[MoELayer | AdoptedExperts, ...]

    def forward(
        self,
        *args: Any,
        moe_mask: Tensor | None = None,
        moe_replayed: dict[Router, Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        if moe_replayed is not None:
            with _replaying(moe_replayed):
                return _LendsMask.forward(self, *args, moe_mask=moe_mask, **kwargs)
        if not torch.compiler.is_compiling():  # a guard on it would compile every layer twice
            for block in self.moe_blocks:
                block.was_masked = moe_mask is not None
        # The attention's hub-kernel decorator makes such an assignment too, so this is needed without a mask as well.
        return call_with_temporary_assignments(self._forward_with_mask, moe_mask, args, kwargs)

    def _forward_with_mask(self, mask: Tensor | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if mask is None:
            return super().forward(*args, **kwargs)
        for block in self.moe_blocks:
            block.padding_mask = mask
        try:
            return super().forward(*args, **kwargs)
        finally:
            for block in self.moe_blocks:
                block.padding_mask = None


@contextmanager
def _replaying(replayed: dict[Router, Tensor]) -> Iterator[None]:
    """Also when a layer is recomputed after `replay_routing` has ended."""
    before = {router: router.replayed for router in replayed}
    for router, expert_ids in replayed.items():
        router.replayed = expert_ids
    try:
        yield
    finally:
        for router, earlier in before.items():
            router.replayed, router.was_replayed = earlier, False


def _pass_replayed_routing(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if torch.compiler.is_compiling():
        return None
    routers = [module for module in model.moe_routers if module.replayed is not None]  # type: ignore[union-attr]
    return (args, {**kwargs, "moe_replayed": {router: router.replayed for router in routers}}) if routers else None


class _MaskFromArguments:
    """A forward pre-hook for the model that calls the decoder layers."""

    def __init__(self, model: nn.Module) -> None:
        self.argument_names = tuple(inspect.signature(type(model).forward).parameters)[1:]

    def __call__(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "routing" in kwargs:
            raise ValueError(
                "a transformers model does not pass routing= on to its MoE layers: run it within "
                "`with moe_layer.replay_routing(model, routing):`"
            )
        given = {**dict(zip(self.argument_names, args, strict=False)), **kwargs}
        inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if inputs is None or kwargs.get("moe_mask", True) is None:  # an explicit None means "no mask"
            return None
        batch, length = inputs.shape[:2]
        mask = given.get("moe_mask")
        if mask is not None:
            shape = getattr(mask, "shape", type(mask))
            require(shape == (batch, length), "moe_mask", "a tensor of shape [batch, sequence], like the input", shape)
        else:
            mask = given.get("attention_mask")
            if not isinstance(mask, Tensor) or mask.ndim != 2:
                return None
            mask = mask[:, -length:]  # it covers cached tokens too
        mask = mask != 0
        if given.get("moe_mask") is None and not torch.compiler.is_compiling():
            vars(mask)["is_from_attention_mask"] = True
        return args, {**kwargs, "moe_mask": mask}


def is_from_attention_mask(moe_mask: Tensor | None) -> bool:
    """Whether the hook above made it, and not the caller."""
    return getattr(moe_mask, "is_from_attention_mask", False)


def connect_masks(model: nn.Module) -> None:
    """Also reaches layers that were placed by hand. Calling it again takes in those that have come since."""
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            _connect_mask(module)
        if type(module).__name__ in _EXPAND_THE_MASK and not hasattr(module, "moe_routers"):
            module.register_forward_pre_hook(_MaskFromArguments(module), with_kwargs=True)
            module.moe_routers = ()  # type: ignore[assignment]


def _connect_mask(model: nn.Module) -> None:
    """Does nothing unless `model` holds a list of layers with MoE blocks in them."""
    stacks = [child for child in model.children() if isinstance(child, nn.ModuleList)]
    layers = [layer for stack in stacks if _blocks_in(stack) for layer in stack]
    for layer in layers:
        mix_in(_LendsMask, layer)
        layer.moe_blocks = _blocks_in(layer)  # type: ignore[assignment]
    if layers and not hasattr(model, "moe_routers"):
        model.register_forward_pre_hook(_MaskFromArguments(model), with_kwargs=True)
        model.register_forward_pre_hook(_pass_replayed_routing, with_kwargs=True)
    if layers:
        model.moe_routers = tuple(m for m in model.modules() if isinstance(m, Router))  # type: ignore[assignment]


def _blocks_in(module: nn.Module) -> tuple[MoELayer | AdoptedExperts, ...]:
    return tuple(block for block in module.modules() if isinstance(block, MoELayer | AdoptedExperts))
