"""DeepSpeed's ZeRO, as an `Engine`."""

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.optim.groups import parameter_groups
from moe_layer.parallel import global_state_dict
from moe_layer.train.engines.optimizers import set_lr
from moe_layer.train.launch.world import World
from moe_layer.train.models.source import Source
from moe_layer.train.settings.config import Config, OptimizerConfig, flatten


class DeepSpeedEngine:
    def __init__(self, source: Source, config: Config, world: World, layout: dict[str, Any]) -> None:
        if importlib.util.find_spec("deepspeed") is None:
            raise ValueError('engine=deepspeed needs DeepSpeed: run `pip install "moe_layer[deepspeed]"`')
        from moe_layer import deepspeed

        def make_optimizer(groups: Any) -> torch.optim.Optimizer:
            self._optimizer = _adamw(groups, config.optimizer)
            return self._optimizer

        settings = _deepspeed_config(config, world)
        self.model, self._rank = source.build(), world.rank
        self._engine, *_ = deepspeed.initialize(
            self.model,
            config=settings,
            optimizer=make_optimizer,
            model_parameters=parameter_groups(self.model, config.optimizer.weight_decay),
            **layout,
        )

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


def _deepspeed_config(config: Config, world: World) -> dict[str, Any]:
    train, extra = config.train, config.engine.config
    assert train.micro_batch_size is not None
    ours: dict[str, Any] = {
        "train_batch_size": train.global_batch_size,
        "train_micro_batch_size_per_gpu": train.micro_batch_size,
        "gradient_accumulation_steps": train.global_batch_size // (train.micro_batch_size * world.size),
        "gradient_clipping": config.optimizer.max_grad_norm or 0.0,
        "bf16": {"enabled": train.precision == "bf16"},
        "zero_optimization": {"stage": config.engine.zero_stage},
        "zero_allow_untested_optimizer": True,
    }
    extra = {"zero_force_ds_cpu_optimizer": False} | extra  # or offloading insists on an optimizer that it compiles
    for key in flatten(extra):
        if key in flatten(ours) or key.split(".")[0] in ("optimizer", "scheduler", "fp16"):
            raise ValueError(f"engine.config.{key} is the trainer's to set, from train.*, optimizer.* and engine.*")
    return extra | {
        key: value | extra.get(key, {}) if isinstance(value, dict) else value for key, value in ours.items()
    }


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
