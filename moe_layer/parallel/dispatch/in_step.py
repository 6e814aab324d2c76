"""What a rank is doing in a call of the experts. Ranks compare it, so that they raise instead of mixing their rows."""

from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.core.checks import FLOATS


class Call(NamedTuple):
    layer: int
    dtype: int  # its place in FLOATS
    grad_enabled: int
    x_needs_grad: int
    weights_need_grad: int

    @classmethod
    def of(cls, layer: int, x: Tensor, weights: Tensor) -> "Call":
        grad = torch.is_grad_enabled()
        return cls(layer, FLOATS.index(x.dtype), grad, grad and x.requires_grad, grad and weights.requires_grad)

    def describe(self) -> str:
        return f"MoE layer {self.layer} in {FLOATS[self.dtype]} with gradients {'on' if self.grad_enabled else 'off'}"


def require_in_step(calls: list[Call]) -> None:
    for rank, call in enumerate(calls):
        if call[:3] != calls[0][:3]:
            raise RuntimeError(
                f"the ranks that share these experts are out of step: the group's rank 0 runs {calls[0].describe()}, "
                f"and its rank {rank} runs {call.describe()}. Every rank must run the same layers in the same order; "
                "give a rank that has no data an empty or fully masked batch"
            )
