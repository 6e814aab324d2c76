"""FSDP2 and DeepSpeed, behind the little that the loop needs of them."""

import importlib.util
import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.parallel import clip_grad_norm_, global_state_dict
from moe_layer.train.config import Config, flatten
from moe_layer.train.data.batch import MicroBatch
from moe_layer.train.forward import attach_loss, compile_dense_parts
from moe_layer.train.model import Source
from moe_layer.train.optimizer import adamw, parameter_groups
from moe_layer.train.world import World

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Engine(Protocol):
    """Every rank makes the same calls. A gradient is the mean over ranks of the sum over a step's `backward` calls."""

    model: Any  # the transformers model, sharded

    def forward(self, batch: MicroBatch) -> Tensor:
        """The sum of the targets' losses."""

    def backward(self, loss: Tensor, *, last: bool) -> None: ...

    def step(self, lr: float) -> float:
        """Clips, updates, and returns the norm before clipping. If that is not finite, nothing is updated."""

    def optimizer_state(self) -> dict[str, Tensor]:
        """The live tensors, which a checkpoint reads and fills in place."""

    def adopt_weights(self) -> None:
        """Called when the model's weights have been loaded, before the optimizer's state is."""


def build_engine(source: Source, config: Config, world: World) -> Engine:
    engine: Engine = (DeepSpeedEngine if config.engine.name == "deepspeed" else FSDPEngine)(source, config, world)
    attach_loss(engine.model, fused=config.train.loss == "fused")
    if config.train.compile:
        compile_dense_parts(engine.model)
    engine.model.train()
    engine.model.config.architectures = [type(engine.model).__name__.removeprefix("FSDP")]  # for the checkpoints
    return engine


class FSDPEngine:
    def __init__(self, source: Source, config: Config, world: World) -> None:
        compute_dtype = torch.bfloat16 if config.train.precision == "bf16" else None
        self.model = source.build(compute_dtype=compute_dtype, device=world.device, **_layout(config))
        self._names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._optimizer = adamw(parameter_groups(self.model, config.optimizer.weight_decay), config.optimizer)
        self._max_norm = config.optimizer.max_grad_norm or math.inf

    def forward(self, batch: MicroBatch) -> Tensor:
        return self.model(batch)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        loss.backward()

    def step(self, lr: float) -> float:
        norm = float(clip_grad_norm_(self._names, self._max_norm))  # the step's one wait for the device
        if math.isfinite(norm):
            _set_lr(self._optimizer, lr)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{self._names[parameter]}.{key}": tensor
            for parameter, state in _adam_state(self._optimizer).items()
            for key, tensor in state.items()
        }

    def adopt_weights(self) -> None:
        pass  # they are the master weights


class DeepSpeedEngine:
    def __init__(self, source: Source, config: Config, world: World) -> None:
        if importlib.util.find_spec("deepspeed") is None:
            raise ValueError('engine=deepspeed needs DeepSpeed: run `pip install "moe_layer[deepspeed]"`')
        from moe_layer import deepspeed

        def make_optimizer(groups: Any) -> torch.optim.Optimizer:
            self._optimizer = adamw(groups, config.optimizer)
            return self._optimizer

        settings = _deepspeed_config(config, world)
        self.model, self._rank = source.build(), world.rank
        self._engine, *_ = deepspeed.initialize(
            self.model,
            config=settings,
            optimizer=make_optimizer,
            model_parameters=parameter_groups(self.model, config.optimizer.weight_decay),
            **_layout(config),
        )

    def forward(self, batch: MicroBatch) -> Tensor:
        return self._engine(batch)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        self._engine.backward(loss, scale_wrt_gas=False)
        if not last:
            self._engine.step()  # which only counts the micro-batch

    def step(self, lr: float) -> float:
        _set_lr(self._optimizer, lr)
        self._engine.step()
        return float(self._engine.get_global_grad_norm())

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


def _layout(config: Config) -> dict[str, Any]:
    return {
        "ep_size": config.parallel.ep,
        "dispatch": config.parallel.dispatch or "counted",
        "max_rows": config.parallel.max_rows,
        "activation_checkpointing": bool(config.train.activation_checkpointing),
    }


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
    for key in flatten(extra):
        if key in flatten(ours) or key.split(".")[0] in ("optimizer", "scheduler", "fp16"):
            raise ValueError(f"engine.config.{key} is the trainer's to set, from train.*, optimizer.* and engine.*")
    return extra | {
        key: value | extra.get(key, {}) if isinstance(value, dict) else value for key, value in ours.items()
    }


def _set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def _adam_state(optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, dict[str, Tensor]]:
    """Makes what AdamW would make at its first step, so that there is always something to load into."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        if not optimizer.state[parameter]:
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter].update(moments, step=torch.zeros((), device=parameter.device))
    return {parameter: optimizer.state[parameter] for parameter in parameters}


def _placed_like(weight: Tensor, local: Tensor) -> Tensor:
    if isinstance(weight, DTensor) and local.ndim > 0:
        return DTensor.from_local(local, weight.device_mesh, weight.placements, run_check=False)
    return local
