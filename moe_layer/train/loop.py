"""The training loop."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.nn.balance import update_balance
from moe_layer.nn.layer import moe_layers
from moe_layer.train.checkpoints import Saver
from moe_layer.train.config import Config
from moe_layer.train.data import Batch, Data
from moe_layer.train.engines import Engine
from moe_layer.train.errors import JobError
from moe_layer.train.monitor import Monitor
from moe_layer.train.optimizer import learning_rate
from moe_layer.train.step import Passes
from moe_layer.train.world import World


@dataclass
class Loop:
    """The batch, the learning rate and the random numbers of a step are functions of its number."""

    config: Config
    run_dir: Path
    world: World
    engine: Engine
    data: Data
    monitor: Monitor
    saver: Saver

    def __post_init__(self) -> None:
        self._passes = Passes(self.config, self.world, self.engine, self.monitor)

    def run(self, first_step: int, stop_requested: threading.Event) -> None:
        train, monitor = self.config.train, self.monitor
        held_out = self.data.held_out() if train.eval_every else None
        skipped = 0
        for step in range(first_step, train.steps + 1):
            with self._profiler(step):
                skipped = 0 if self._train_step(step) else skipped + 1
            if skipped == train.max_skipped_steps:
                monitor.flush()
                self.saver.wait()
                raise JobError(
                    f"the gradient was not finite in {skipped} steps in a row, up to step {step} "
                    "(train.max_skipped_steps). Lower optimizer.lr, or look for a fault in the data or the weights"
                )
            self.saver.check()
            # A signal reaches the ranks at different moments, or only one of them.
            stopping = self.world.any(stop_requested.is_set()) and step < train.steps
            if held_out is not None and self._is_due(step, train.eval_every):
                with monitor.paused():
                    monitor.evaluation(step, self._evaluate(held_out))
            if stopping or self._is_due(step, self.config.checkpoint.every):
                with monitor.paused():
                    monitor.flush()  # a checkpoint is never ahead of metrics.jsonl
                    self.saver.save(step)
            if stopping:
                self.saver.wait()
                monitor.message(f"Stopped and saved at step {step}. The same command resumes.")
                return
        self.saver.wait()

    def _train_step(self, step: int) -> bool:
        """Returns whether the weights were updated."""
        engine, monitor, world = self.engine, self.monitor, self.world
        torch.manual_seed(int(np.random.SeedSequence([self.config.train.seed, step, world.rank]).generate_state(1)[0]))
        with monitor.phase("data"):
            batch = self.data.batch(step)
        losses = self._passes.accumulate_gradients(batch)

        lr = learning_rate(self.config.optimizer, step, self.config.train.steps)
        with monitor.phase("optimizer"):
            mean_loss = self._global_mean(losses, batch)
            norm = engine.step(lr)
            updated = math.isfinite(norm)
            (update_balance if updated else _discard_loads)(engine.model)
        epoch = self.data.epochs(step)
        monitor.end_step(
            step, loss=mean_loss, grad_norm=norm, lr=lr, tokens=batch.tokens, skipped=not updated, epoch=epoch
        )
        return updated

    def _evaluate(self, batch: Batch) -> float:
        return float(self._global_mean(self._passes.evaluate(batch), batch))

    @torch.no_grad()
    def _global_mean(self, sums: list[Tensor], batch: Batch) -> Tensor:
        total = torch.stack(sums).double().sum()
        if self.world.size > 1:
            dist.all_reduce(total)
        return total / max(batch.targets, 1)

    def _is_due(self, step: int, every: int) -> bool:
        return every > 0 and (step % every == 0 or step == self.config.train.steps)

    @contextmanager
    def _profiler(self, step: int) -> Iterator[None]:
        if step != self.config.train.profile_step or self.world.rank != 0:
            yield
            return
        with torch.profiler.profile() as profile:
            yield
        trace = self.run_dir / f"trace-step-{step}.json"
        with self.monitor.paused():
            profile.export_chrome_trace(str(trace))
        self.monitor.message(f"Wrote {trace}, which Perfetto opens.")


def _discard_loads(model: nn.Module) -> None:
    """Ends a skipped step's statistics without letting them steer the routers."""
    buffers = [buffer for _, layer in moe_layers(model) for buffer in layer.router.buffers()]
    before = [buffer.clone() for buffer in buffers]
    update_balance(model)
    for buffer, value in zip(buffers, before, strict=True):
        buffer.copy_(value)
