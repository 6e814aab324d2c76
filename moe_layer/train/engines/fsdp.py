"""FSDP2 with this package's optimizers, as an `Engine`."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from moe_layer.train.engines.lending import LentExperts, move_frozen_embedding_to_host
from moe_layer.train.engines.optimizers import build_optimizer, set_lr
from moe_layer.train.launch.world import World
from moe_layer.train.models.source import Source
from moe_layer.train.settings.config import Config


class FSDPEngine:
    backward = None

    def __init__(self, source: Source, config: Config, world: World, layout: dict[str, Any]) -> None:
        compute_dtype = torch.bfloat16 if config.train.precision == "bf16" else None
        self.model = source.build(compute_dtype=compute_dtype, device=world.device, **layout)
        self._optimizer = build_optimizer(self.model, config)
        self._lent: LentExperts | None = None
        if config.optimizer.offload:
            train, readers = config.train, world.size // config.parallel.cp_size
            micro_batches = train.global_batch_size // (readers * (train.micro_batch_size or 1))
            move_frozen_embedding_to_host(self.model)
            self._lent = LentExperts(self.model, self._optimizer, micro_batches)
        self._optimizer.named_state()  # which makes it, so that a job with no room for it fails at once

    def accumulating(self) -> AbstractContextManager[None]:
        return nullcontext() if self._lent is None else self._lent.accumulating()

    def forward(self, **inputs: Any) -> Any:
        return self.model(**inputs)

    def step(self, lr: float) -> float:
        set_lr(self._optimizer, lr)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return self._optimizer.read_grad_norm()  # the step's one wait for the device

    def optimizers(self) -> list[torch.optim.Optimizer]:
        return [self._optimizer]

    def optimizer_state(self) -> dict[str, Tensor]:
        return self._optimizer.named_state()

    def adopt_weights(self) -> None:
        pass  # they are the master weights

    def close(self) -> None:
        pass  # The collector sees all of FSDP2's cycles.
