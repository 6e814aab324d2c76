"""What a decoder layer keeps for backward, at each level of `train.recompute`.

    none      what the compiler sees fit to keep
    experts   its input, and the results of attention and of the dense GEMMs
    most      its input, and the result of attention
    all       its input

The router's kernel and the experts' op never run twice. That op keeps its sorted indices, and above "none" its own
backward repeats the up GEMM, which is all that it needs of forward.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from moe_layer.core.tracing import hush_selective_checkpoints

_ALWAYS = ("moe_layer::choose", "moe_layer::experts", "moe_layer::dispatched_experts")
_ATTENTION = ("flex_attention",)
_GEMMS = ("aten::mm", "aten::addmm", "aten::bmm")
_KEPT = {"experts": (*_ALWAYS, *_ATTENTION, *_GEMMS), "most": (*_ALWAYS, *_ATTENTION), "all": _ALWAYS}
_ADAPTER_DEPTH = 128  # so shallow a GEMM is as quick to repeat as its result is to read

LayerForward = Callable[..., Any]  # takes the layer, then its arguments


def selective_forward(level: str) -> LayerForward:
    """For a compiled layer. In eager code each op would take a detour through Python, and be kept even if unneeded."""
    if level == "none":
        return _plain
    hush_selective_checkpoints()
    contexts = functools.partial(create_selective_checkpoint_contexts, functools.partial(_policy, _KEPT[level]))

    def forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(functools.partial(_plain, layer, **kwargs), *args, use_reentrant=False, context_fn=contexts)

    return forward


def eager_forward(level: str) -> LayerForward:
    return _checkpointed if repeats_whole_layers(level) else _plain


def repeats_whole_layers(level: str) -> bool:
    """When they are not compiled."""
    return level in ("most", "all")


def _plain(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


def _checkpointed(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(functools.partial(_plain, layer, **kwargs), *args, use_reentrant=False)


def _policy(kept: tuple[str, ...], context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())  # and so must not run again
    name = op.name().partition(".")[0]
    keep = draws or (name in kept and (name not in _GEMMS or _depth(args) > _ADAPTER_DEPTH))
    return CheckpointPolicy.MUST_SAVE if keep else CheckpointPolicy.PREFER_RECOMPUTE


def _depth(gemm_arguments: tuple[Any, ...]) -> int:
    """A bias may come before the two matrices, and a dtype after them."""
    return [each for each in gemm_arguments if isinstance(each, torch.Tensor)][-1].shape[-2]
