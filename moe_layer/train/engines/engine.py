"""FSDP2 and DeepSpeed, behind the little that the loop needs of them."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor

from moe_layer.hf.fast.head import attach_loss
from moe_layer.metrics.clock import Mark
from moe_layer.optim.adamw import ClippingAdamW
from moe_layer.optim.groups import parameter_groups
from moe_layer.parallel import clip_grad_norm_
from moe_layer.train.data.batch import MicroBatch
from moe_layer.train.engines.deepspeed import DeepSpeedEngine
from moe_layer.train.engines.optimizer_state import set_lr
from moe_layer.train.launch.world import World
from moe_layer.train.models.source import Source
from moe_layer.train.settings.config import Config

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Engine(Protocol):
    """Every rank makes the same calls. A gradient is the mean over ranks of the sum over a step's `backward` calls."""

    model: Any  # the transformers model, sharded

    def forward(self, batch: MicroBatch) -> Tensor:
        """The sum of the targets' losses."""

    def backward(self, loss: Tensor, *, last: bool) -> None: ...

    def step(self, lr: float) -> float:
        """Clips, updates, and returns the norm before clipping. If that is not finite, nothing is updated."""

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """What `rebalance` takes."""

    def optimizer_state(self) -> dict[str, Tensor]:
        """The live tensors, which a checkpoint reads and fills in place."""

    def adopt_weights(self) -> None:
        """Called when the model's weights have been loaded, before the optimizer's state is."""


def build_engine(source: Source, config: Config, world: World) -> Engine:
    engine: Engine
    if config.engine.name == "deepspeed":
        engine = DeepSpeedEngine(source, config, world, _layout(config))
    else:
        engine = FSDPEngine(source, config, world)
    attach_loss(engine.model, fused=config.train.loss == "fused")
    engine.model.train()
    engine.model.config.architectures = [type(engine.model).__name__.removeprefix("FSDP")]  # for the checkpoints
    return engine


class FSDPEngine:
    def __init__(self, source: Source, config: Config, world: World) -> None:
        compute_dtype = torch.bfloat16 if config.train.precision == "bf16" else None
        self.model = source.build(compute_dtype=compute_dtype, device=world.device, **_layout(config))
        self._names = {parameter: name for name, parameter in self.model.named_parameters()}
        self._optimizer = ClippingAdamW(parameter_groups(self.model, config.optimizer.weight_decay), config.optimizer)
        self._reduces_once = bool(config.train.reduce_once)
        if self._reduces_once:
            self.model.set_reshard_after_forward(False)

    def forward(self, batch: MicroBatch) -> Tensor:
        return self.model(batch)

    def backward(self, loss: Tensor, *, last: bool) -> None:
        if self._reduces_once:
            self.model.set_requires_gradient_sync(last)
            self.model.set_reshard_after_backward(last)
        loss.backward()

    def step(self, lr: float) -> float:
        norm = clip_grad_norm_(self._names, math.inf)  # only measures
        on_host, copied = norm.to("cpu", non_blocking=True), Mark(norm.device)
        set_lr(self._optimizer, lr)
        self._optimizer.step(norm)
        self._optimizer.zero_grad()
        copied.wait()  # the step's one wait for the device, which the update keeps busy while the next step starts
        return float(on_host)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self._optimizer]

    def optimizer_state(self) -> dict[str, Tensor]:
        return {
            f"{self._names[parameter]}.{key}": tensor
            for parameter, state in self._optimizer.state.items()
            for key, tensor in state.items()
        }

    def adopt_weights(self) -> None:
        pass  # they are the master weights


def _layout(config: Config) -> dict[str, Any]:
    return {
        "ep_size": config.parallel.ep,
        "dispatch": config.parallel.dispatch or "counted",
        "max_rows": config.parallel.max_rows,
    }
