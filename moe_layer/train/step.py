"""A step's forward and backward passes, and an evaluation's forward passes."""

import torch
from torch import Tensor

from moe_layer.nn.balance import with_aux_loss
from moe_layer.nn.fp8_reuse import reuse_fp8_weights
from moe_layer.train.config import Config
from moe_layer.train.data import Batch
from moe_layer.train.engines import Engine
from moe_layer.train.monitor import Monitor
from moe_layer.train.world import World


class Passes:
    """Both methods return each micro-batch's summed loss."""

    def __init__(self, config: Config, world: World, engine: Engine, monitor: Monitor) -> None:
        self._config, self._world, self._engine, self._monitor = config, world, engine, monitor

    def accumulate_gradients(self, batch: Batch) -> list[Tensor]:
        engine, monitor, world = self._engine, self._monitor, self._world
        with monitor.phase("data"):
            micro_batches = [micro.to(world.device) for micro in batch.micro_batches]
        losses = []
        with reuse_fp8_weights(engine.model):
            for micro in micro_batches:
                with monitor.phase("forward"):
                    losses.append(engine.forward(micro))
                    # Engines average over ranks, and the loss is the mean over the global batch.
                    loss = losses[-1] * (world.size / max(batch.targets, 1))
                    loss = with_aux_loss(loss, engine.model, weight=micro.tokens * world.size / batch.tokens)
                with monitor.phase("backward"):
                    engine.backward(loss, last=micro is micro_batches[-1])
        return losses

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> list[Tensor]:
        model = self._engine.model.eval()
        with reuse_fp8_weights(model):
            losses = [self._engine.forward(micro.to(self._world.device)) for micro in batch.micro_batches]
        model.train()
        return losses
