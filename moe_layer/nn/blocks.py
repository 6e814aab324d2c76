"""A model's repeated blocks: the units of sharding, of activation checkpointing and of initialisation."""

import functools
from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from moe_layer.nn.experts import routed_experts
from moe_layer.nn.layer import moe_layers

_LISTS = (nn.ModuleList, nn.ModuleDict)  # these have no forward


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists that hold routed experts, such as a transformer's decoder layers.

    A member that shares a parameter with the rest of the model is left out, and so stays with the root.
    """
    candidates = list(_candidates(model))
    owners = _uses(model)

    def stands_alone(block: nn.Module) -> bool:
        own, times = _uses(block), candidates.count(block)
        return bool(own) and all(owners[parameter] == times * count for parameter, count in own.items())

    return [block for block in dict.fromkeys(candidates) if stands_alone(block)]


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _candidates(module: nn.Module) -> Iterator[nn.Module]:
    if isinstance(module, (*_LISTS, nn.Sequential)) and any(routed_experts(module)):
        yield from _members(module)
    else:
        for child in module.children():
            yield from _candidates(child)


def _members(container: nn.Module) -> Iterator[nn.Module]:
    members: Any = container.values() if isinstance(container, nn.ModuleDict) else container
    for member in members:  # `children` would leave out a repeat
        if isinstance(member, _LISTS):
            yield from _members(member)
        elif not isinstance(member, nn.ParameterList | nn.ParameterDict | None):
            yield member


def checkpoint_blocks(model: nn.Module) -> None:
    """Makes backward recompute each block. Module names and state-dict keys stay as they are."""
    for module in model.modules():
        if getattr(module, "supports_gradient_checkpointing", False):
            # transformers' own switch also keeps its key-value cache from being filled twice.
            module.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
            return
    for block in find_blocks(model) or [layer for _, layer in moe_layers(model)]:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
