"""What the loop needs of FSDP2 or DeepSpeed, and the choice between them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import Tensor

from moe_layer.train.engines.deepspeed import DeepSpeedEngine
from moe_layer.train.engines.fsdp import FSDPEngine
from moe_layer.train.launch.world import World
from moe_layer.train.models.source import Source
from moe_layer.train.settings.config import Config

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


class Engine(Protocol):
    """Every rank makes the same calls. A gradient is the mean over ranks of the sum over a step's `backward` calls."""

    model: Any  # the transformers model, sharded

    @property
    def backward(self) -> Callable[[Tensor, bool], None] | None:
        """Takes a loss, and whether it is the step's last. None where `loss.backward()` will do."""

    def accumulating(self) -> AbstractContextManager[None]:
        """Surrounds a step's passes. From then until `step`, nothing else may read the weights."""

    def forward(self, **inputs: Any) -> Any:
        """Calls the model."""

    def step(self, lr: float) -> float:
        """Clips, updates, and returns the norm before clipping. If that is not finite, nothing is updated."""

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """What `rebalance` takes."""

    def optimizer_state(self) -> dict[str, Tensor]:
        """The live tensors, which a checkpoint reads and fills in place."""

    def adopt_weights(self) -> None:
        """Called when the model's weights have been loaded, before the optimizer's state is."""

    def close(self) -> None:
        """Lets the collector free the model. It may wait for the device, so it must not follow a rank's failure."""


def build_engine(source: Source, config: Config, world: World) -> Engine:
    parallel = config.parallel
    layout = {"ep_size": parallel.ep, "dispatch": parallel.dispatch or "counted", "max_rows": parallel.max_rows}
    engine: Engine
    if config.engine.name == "deepspeed":
        engine = DeepSpeedEngine(source, config, world, layout)
    else:
        engine = FSDPEngine(source, config, world, layout | {"cp_size": parallel.cp_size})
    engine.model.train()
    engine.model.config.architectures = [type(engine.model).__name__.removeprefix("FSDP")]  # for the checkpoints
    return engine
