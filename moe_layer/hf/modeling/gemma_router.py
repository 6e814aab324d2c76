"""Two quicker steps for Gemma's routers, with the same results.

They look a trained scale up for each chosen expert, as `scales[ids]`. The backward of that adds every pair's gradient
to one of a few numbers with atomics, which is slow and does not repeat. A gather from a row for each token has a plain
sum as its backward. And on such short rows, torch's top-k takes six times as long as our router's kernel.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from moe_layer.core.tracing import call_with_temporary_assignments
from moe_layer.core.types import ChoiceRule
from moe_layer.ops.routing import choose


class QuickGemmaRouter(nn.Module):
    """Goes in front of the router's class."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return call_with_temporary_assignments(_with_quicker_steps, super().forward, *args, **kwargs)


def _with_quicker_steps(forward: Any, *args: Any, **kwargs: Any) -> Any:
    with _QuickerSteps():
        return forward(*args, **kwargs)


class _QuickerSteps(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__:
            table, ids = args
            if table.ndim == 1 and isinstance(ids, Tensor) and ids.ndim == 2:
                return table.expand(ids.shape[0], -1).gather(1, ids)
        return (_top_k if function is torch.topk else function)(*args, **(kwargs or {}))


def _top_k(scores: Tensor, k: int, dim: int = -1, **others: Any) -> tuple[Tensor, Tensor]:
    if others or scores.ndim != 2 or dim not in (-1, 1):
        return scores.topk(k, dim, **others)
    ids = choose(scores.detach(), ChoiceRule.largest(k), None, None, 1, backend="auto").expert_ids
    return scores.gather(1, ids), ids
