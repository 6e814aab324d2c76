"""Which modules the names in `add_lora(modules=...)` stand for."""

from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from moe_layer.core.checks import require
from moe_layer.nn.router import Router

ALL_LINEAR = "all-linear"  # as in PEFT: without the head
ROUTERS = "router"  # whatever a family calls them


class Targets(NamedTuple):
    layers: list[str]  # linear layers and embeddings, which PEFT adapts
    routers: list[str]


def find_targets(model: Any, modules: Collection[str]) -> Targets:
    """A parent's name stands for its linear layers. An embedding or a router has to be named itself."""
    every = dict(model.named_modules())
    routers = {name for name, module in every.items() if isinstance(module, Router)}
    linears = {name for name, module in every.items() if isinstance(module, nn.Linear)} - routers
    by_own_name = routers | {name for name, module in every.items() if isinstance(module, nn.Embedding)}
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    found: set[str] = set()
    for wanted in modules:
        if wanted == ALL_LINEAR:
            matches = {name for name in linears if every[name] is not head}
        elif wanted == ROUTERS and routers:
            matches = routers
        else:
            matches = {name for name in linears if f".{wanted}." in f".{name}."}
            matches |= {name for name in by_own_name if f".{name}".endswith(f".{wanted}")}
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linears | by_own_name}))
        expected = f"the name of linear layers, embeddings or routers ({known}), of a parent, or {ALL_LINEAR!r}"
        require(bool(matches), "each of modules", expected, wanted)
        found |= matches
    return Targets(sorted(found - routers), sorted(found & routers))
