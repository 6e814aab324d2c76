"""Calls a compiled layer so that one compilation serves every layer of its kind, and every number of tokens."""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from moe_layer.core.tracing import mark_dynamic
from moe_layer.step import layer_graphs
from moe_layer.step.recompute import LayerForward, class_forward

Axes = dict[int, int | None]  # for each tensor, by its id, the axis that has a place for each token


@functools.cache
def compiled(forward: LayerForward, *, graphed: bool) -> LayerForward:
    options: dict[str, Any] = {"backend": layer_graphs.backend} if graphed else {}
    return torch.compile(forward, fullgraph=True, dynamic=False, **options)


@functools.cache
def compiled_part() -> LayerForward:
    """For attention, a norm or a dense MLP on its own."""
    return torch.compile(class_forward)


def hidden_of(args: Any, kwargs: Any) -> Tensor:
    """A layer's main input."""
    return next(each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_floating_point())


def shareable_arguments(layer: nn.Module, args: Any, kwargs: Any, *, tokens_vary: bool) -> tuple[Any, Any, Axes]:
    hidden = hidden_of(args, kwargs)
    length = hidden.shape[1 if hidden.ndim > 2 else 0]
    axes: Axes = {}
    # Otherwise the first layer, whose input may come from a frozen embedding, would be compiled on its own.
    lacks_grad = torch.is_grad_enabled() and not hidden.requires_grad
    needs_grad = lacks_grad and any(parameter.requires_grad for parameter in layer.parameters())

    @functools.cache
    def shareable(tensor: Tensor) -> Tensor:
        result = tensor.detach().requires_grad_() if tensor is hidden and needs_grad else tensor
        if tokens_vary:
            result = result.contiguous()
            axes[id(result)] = axis = _axis_of_tokens(result, length)
            if axis is not None:
                mark_dynamic(result, axis)
        return result

    if needs_grad or tokens_vary:
        args, kwargs = tree_map_only(Tensor, shareable, (args, kwargs))
    return args, kwargs, axes


def _axis_of_tokens(tensor: Tensor, length: int) -> int | None:
    axes = [axis for axis, size in enumerate(tensor.shape) if size == length]
    return 1 if 1 in axes else next(iter(axes), None)
