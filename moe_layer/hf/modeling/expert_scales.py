"""Gemma's routers look a trained scale up for each chosen expert, as `scales[ids]`.

The backward of that adds every pair's gradient to one of a few numbers with atomics, which is slow and does not repeat.
A gather from a row for each token has the same result, and a plain sum as its backward.
"""

from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_layer.core.tracing import call_with_temporary_assignments


class GathersExpertScales(nn.Module):
    """Goes in front of the router's class."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_temporary_assignments(_with_gathers, super().forward, *args, **kwargs)


def _with_gathers(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with _LookupsAsGathers():
        return forward(*args, **kwargs)


class _LookupsAsGathers(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            table, ids = args
            if table.ndim == 1 and isinstance(ids, Tensor) and ids.ndim == 2:
                return table.expand(ids.shape[0], -1).gather(1, ids)
        return function(*args, **(kwargs or {}))
