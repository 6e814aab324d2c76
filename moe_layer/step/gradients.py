"""Gradients that stay where they are, because a CUDA graph adds to them where they were when it was captured."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from moe_layer.parallel.placement import local_tensor


class KeptGradients:
    def __init__(self) -> None:
        self._grads: list[tuple[nn.Parameter, Tensor]] = []

    def adopt(self, parameters: Iterable[nn.Parameter]) -> None:
        """Keeps the gradients that these have now, in the place of any that were kept before."""
        self._grads = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]

    @torch.no_grad()
    def attach(self) -> None:
        """The caller may have set the gradients to None, which stands for zeros, or replaced them."""
        cleared = []
        for parameter, grad in self._grads:
            if parameter.grad is None:
                cleared.append(local_tensor(grad))
            elif parameter.grad is not grad:
                grad.copy_(parameter.grad)
            else:
                continue
            parameter.grad = grad
        if cleared:
            torch._foreach_zero_(cleared)
