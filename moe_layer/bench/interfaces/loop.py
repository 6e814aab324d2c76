"""A loop of a user's own, from the public names alone."""

from pathlib import Path

import moe_layer
from moe_layer.bench.interfaces.base import Job, profiled
from moe_layer.hf import optimize
from moe_layer.metrics import StepMeter
from moe_layer.metrics.record import Record
from moe_layer.train.engines.engine import DTYPES
from moe_layer.train.engines.optimizers import build_optimizer


class OwnLoop:
    def __init__(self, job: Job, steps: int) -> None:
        config, world = job.config, job.world
        assert config.train.precision is not None
        count = len(job.stock_micro_batches(0))
        self.model = optimize(job.users_model())
        self._step = moe_layer.Step(self.model, lambda model, batch: model(**batch).loss / count)
        self._optimizer = build_optimizer(self.model, config)
        self._job, self._done = job, 0
        self._records: list[Record] = []
        dtype = DTYPES[config.train.precision]
        self._meter = StepMeter(self.model, self._records.append, device=world.device, dtype=dtype, group=world.control)

    def advance(self, steps: int, trace: Path | None = None) -> list[Record]:
        for remaining in reversed(range(steps)):
            with profiled(None if remaining else trace):
                self._train_step()
        self._meter.flush()
        return self._records[-steps:]

    def _train_step(self) -> None:
        meter, self._done = self._meter, self._done + 1
        with meter.phase("data"):
            micro_batches = self._job.stock_micro_batches(self._done)
        with meter.phase("forward_backward"):
            self._step(micro_batches)
        with meter.phase("optimizer"):
            self._optimizer.step()
            self._optimizer.zero_grad()
            moe_layer.update_balance(self.model)
        cp = self._job.config.parallel.cp_size
        for micro_batch in micro_batches:
            meter.count_tokens(micro_batch["position_ids"][:, self._job.world.rank % cp :: cp])
        meter.add({"grad_norm": self._optimizer.grad_norm})
        meter.end_step(self._done)

    def release_graphs(self) -> None:
        self._step.release()

    def close(self) -> None:
        self.release_graphs()
