"""The FSDP engine's optimizer."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_layer.ops.adamw import Slot, adamw_
from moe_layer.train.settings.config import OptimizerConfig

_MOMENTS = {
    "fp32": {"exp_avg": torch.float32, "exp_avg_sq": torch.float32},
    "lean": {"moments": torch.int16},  # see core/moments.py
}


class ClippingAdamW(torch.optim.Optimizer):
    """AdamW that clips as it updates, and never waits for the GPU. Its state exists from the start."""

    def __init__(self, groups: list[dict], config: OptimizerConfig) -> None:
        super().__init__(groups, {"lr": config.lr, "weight_decay": config.weight_decay})
        self._config, self._moments = config, _MOMENTS[config.precision]
        parameters = [parameter for group in self.param_groups for parameter in group["params"]]
        self._seeds = {parameter: number for number, parameter in enumerate(parameters)}
        for parameter in parameters:
            moments = {name: torch.zeros_like(parameter, dtype=dtype) for name, dtype in self._moments.items()}
            self.state[parameter].update(moments, step=torch.zeros((), device=parameter.device))

    @torch.no_grad()
    def step(self, grad_norm: Tensor) -> None:  # type: ignore[override]
        """`grad_norm` is that of all ranks' gradients. If it is not finite, nothing changes."""
        config = self._config
        clipping = 1 if config.max_grad_norm is None else (config.max_grad_norm / (grad_norm + 1e-6)).clamp(max=1)
        grad_scale = torch.where(grad_norm.isfinite(), clipping, math.nan)
        for group in self.param_groups:
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                adamw_(
                    [self._slot(parameter) for parameter in parameters],
                    grad_scale,
                    lr=group["lr"],
                    betas=(config.betas[0], config.betas[1]),
                    eps=config.eps,
                    weight_decay=group["weight_decay"],
                )
                torch.autograd.graph.increment_version(parameters)

    @torch.no_grad()
    def zero_grad(self, set_to_none: bool = False) -> None:
        """In place by default, since a CUDA graph adds to the gradients where they were when it was captured."""
        if set_to_none:
            return super().zero_grad()
        if grads := [_local(parameter.grad) for parameter in self._seeds if parameter.grad is not None]:
            torch._foreach_zero_(grads)

    def _slot(self, parameter: Any) -> Slot:
        state = self.state[parameter]
        moments = tuple(_local(state[name]) for name in self._moments)
        return Slot(_local(parameter), _local(parameter.grad), moments, state["step"], self._seeds[parameter])


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
