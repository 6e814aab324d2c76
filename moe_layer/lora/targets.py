"""Which modules the names in `add_lora(modules=...)` stand for."""

import functools
import inspect
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from moe_layer.core.checks import require
from moe_layer.nn.router import Router

ALL_LINEAR = "all-linear"  # as in PEFT: without the head
ROUTERS = "router"  # whatever a family calls them
ATTENTION = "self_attn"  # also in a family that has another name for it

_WEIGHT_READ = re.compile(r"self\.(\w+)\.weight\b(?!\.(?:dtype|device|shape))")


class Targets(NamedTuple):
    layers: list[str]  # linear layers and embeddings, which PEFT adapts
    routers: list[str]


def find_targets(model: Any, modules: Collection[str]) -> Targets:
    """A parent's name stands for its linear layers. An embedding or a router has to be named itself.

    Layers on which an adapter would not train are left out, unless they are given by their full name.
    """
    every = dict(model.named_modules())
    routers = {name for name, module in every.items() if isinstance(module, Router)}
    linears = {name for name, module in every.items() if isinstance(module, nn.Linear)} - routers
    by_own_name = routers | {name for name, module in every.items() if isinstance(module, nn.Embedding)}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    found = set(modules) & (linears | by_own_name)
    linears = {name for name in linears if every[name] is head or _can_learn(name, every)}
    for wanted in [name for name in modules if "." not in name or name not in found]:
        if wanted == ALL_LINEAR:
            matches = {name for name in linears if every[name] is not head}
        elif wanted == ROUTERS and routers:
            matches = routers
        else:
            matches = {name for name in linears if f".{wanted}." in f".{name}."}
            matches |= {name for name in by_own_name if f".{name}".endswith(f".{wanted}")}
        if wanted == ATTENTION and not matches:
            parents = tuple(f"{name}." for name, module in every.items() if "Attention" in type(module).__name__)
            matches = {name for name in linears if name.startswith(parents)}
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linears | by_own_name}))
        expected = f"the name of linear layers, embeddings or routers ({known}), of a parent, or {ALL_LINEAR!r}"
        require(bool(matches), "each of modules", expected, wanted)
        found |= matches
    return Targets(sorted(found - routers), sorted(found & routers))


def _can_learn(name: str, every: dict[str, nn.Module]) -> bool:
    """False for a layer that is no plain product, is not called, or only helps sparse attention to choose its keys."""
    parent, _, own = name.rpartition(".")
    kind: Any = type(every[parent])
    is_plain = type(every[name]).forward is nn.Linear.forward
    return is_plain and own not in _bypassed_children(kind) and "indexer" not in parent


@functools.cache
def _bypassed_children(kind: type) -> set[str]:
    """The children whose weight a class reads itself, as Mamba hands `out_proj.weight` to a fused kernel."""
    names: set[str] = set()
    for each in kind.__mro__:
        if each.__module__.startswith("transformers.models."):
            methods = [
                method for name, method in vars(each).items() if inspect.isfunction(method) and "init" not in name
            ]
            names.update(name for method in methods for name in _WEIGHT_READ.findall(inspect.getsource(method)))
    return names
