"""Puts a handler in front of one module's `forward`, and keeps its class, its signature and its hooks."""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

Forward = Callable[..., Any]
Handler = Callable[..., Any]  # takes the module, the forward that it had before, and that forward's arguments
Kind = TypeVar("Kind")

_ATTRIBUTE = "_moe_takeovers"


class _Takeover(NamedTuple):
    handler: Handler | None
    previous: Forward

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module runs as it did before, since compiled code and graphs cannot follow it."""
        return tuple, ((None, self.previous),)


def take_over_forward(module: nn.Module, handler: Handler) -> None:
    """The handler stands aside while the module is traced as part of a larger `torch.compile`."""
    takeovers = vars(module).setdefault(_ATTRIBUTE, [])
    place = len(takeovers)
    takeovers.append(_Takeover(handler, module.forward))

    @functools.wraps(type(module).forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        handler, previous = getattr(self, _ATTRIBUTE)[place]
        if handler is None or torch.compiler.is_compiling():
            return previous(*args, **kwargs)
        return handler(self, previous, *args, **kwargs)

    module.forward = MethodType(forward, module)  # accelerate and TRL expect a bound method


def handler_of(module: nn.Module, kind: type[Kind]) -> Kind | None:
    return next((handler for handler, _ in vars(module).get(_ATTRIBUTE, ()) if isinstance(handler, kind)), None)
