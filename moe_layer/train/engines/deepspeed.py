"""DeepSpeed's ZeRO, as an `Engine`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.parallel import global_state_dict
from moe_layer.train.engines.checks import deepspeed_config
from moe_layer.train.engines.optimizers import set_lr, trained_groups
from moe_layer.train.launch.world import World
from moe_layer.train.models.source import Source
from moe_layer.train.settings.config import Config, OptimizerConfig


class DeepSpeedEngine:
    def __init__(self, source: Source, config: Config, world: World, layout: dict[str, Any]) -> None:
        settings = deepspeed_config(config, world.size)
        from moe_layer import deepspeed

        def make_optimizer(groups: Any) -> torch.optim.Optimizer:
            self._optimizer = _adamw(groups, config.optimizer)
            return self._optimizer

        self.model, self._rank = source.build(), world.rank
        self._engine, *_ = deepspeed.initialize(
            self.model,
            config=settings,
            optimizer=make_optimizer,
            model_parameters=trained_groups(self.model, config),
            **layout,
        )

    def accumulating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def forward(self, **inputs: Any) -> Any:
        return self._engine(**inputs)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        if not last:
            self._engine.step()  # which only counts the micro-batch

    def step(self, lr: float) -> float:
        set_lr(self._optimizer, lr)
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self._optimizer]

    def optimizer_state(self) -> dict[str, Tensor]:
        """ZeRO 1 and 2 optimise flat fp32 partitions, which mean something only in this layout."""
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        weights = global_state_dict(self.model)
        tensors: dict[str, Tensor] = {}
        for number, (parameter, state) in enumerate(_adam_state(self._optimizer).items()):
            if parameter in names:
                name = names[parameter]
                tensors |= {f"{name}.{key}": _placed_like(weights[name], tensor) for key, tensor in state.items()}
            else:
                partition = {"master": parameter.detach(), **state}
                tensors |= {f"rank_{self._rank}.{number}.{key}": tensor for key, tensor in partition.items()}
        return tensors

    def adopt_weights(self) -> None:
        if refresh := getattr(self._engine.optimizer, "refresh_fp32_params", None):
            refresh()

    def close(self) -> None:
        self._engine.destroy()  # ZeRO's gradient hooks make a cycle that the collector cannot see.


def _placed_like(weight: Tensor, local: Tensor) -> Tensor:
    if isinstance(weight, DTensor) and local.ndim > 0:
        return DTensor.from_local(local, weight.device_mesh, weight.placements, run_check=False)
    return local


def _adamw(groups: list[dict], config: OptimizerConfig) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, lr=config.lr, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)


def _adam_state(optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, dict[str, Tensor]]:
    """Makes what torch's AdamW would make at its first step, so that there is something to load into."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        if not optimizer.state[parameter]:
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter].update(moments, step=torch.zeros((), device=parameter.device))
    return {parameter: optimizer.state[parameter] for parameter in parameters}
