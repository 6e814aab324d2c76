"""Gives a stock module a class of ours, and keeps its parameters, hooks and `isinstance` checks."""

import functools
from typing import Any

from torch import nn


def mix_in(ours: type[nn.Module], module: nn.Module, **aliases: str | None) -> None:
    """Puts `ours` in front of the module's class. Each alias is our name for one of the module's own attributes."""
    if isinstance(module, ours):  # two blocks share it
        return
    renamed = tuple((alias, name) for alias, name in aliases.items() if name is not None and name != alias)
    module.__class__ = _mixed_class(ours, type(module), renamed)  # type: ignore[arg-type]


@functools.cache
def _mixed_class(ours: type[nn.Module], stock: type[nn.Module], aliases: tuple[tuple[str, str], ...]) -> type:
    def alias_of(name: str) -> property:
        return property(lambda self: getattr(self, name))

    def reduce(self: nn.Module, protocol: int) -> Any:
        if type(self) is not mixed:
            return object.__reduce_ex__(self, protocol)
        return _blank_instance, (ours, stock, aliases), self.__getstate__()  # pickle cannot find `mixed` by name

    # The name stays, because wrapping policies and device maps find layers by it.
    namespace = {alias: alias_of(name) for alias, name in aliases}
    mixed = type(stock.__name__, (ours, stock), {**namespace, "__reduce_ex__": reduce, "__module__": ours.__module__})
    return mixed


def _blank_instance(*recipe: Any) -> nn.Module:
    return object.__new__(_mixed_class(*recipe))
