"""The training loop."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.nn.balance import update_balance
from moe_layer.nn.layer import moe_layers
from moe_layer.train.checkpoint.state import Saver
from moe_layer.train.data import Batch
from moe_layer.train.engines.engine import Engine
from moe_layer.train.errors import JobError, blaming_input
from moe_layer.train.launch.world import World
from moe_layer.train.monitor import Monitor
from moe_layer.train.passes import Passes
from moe_layer.train.rebalancing import Rebalancer
from moe_layer.train.schedule import learning_rate
from moe_layer.train.settings.config import Config


class Batches(Protocol):
    """What the loop asks of its data. A subclass need only have `batch`."""

    def batch(self, step: int) -> Batch: ...

    def held_out(self) -> Batch | None:
        return None

    def epochs(self, step: int) -> float | None:
        return None


@dataclass
class Loop:
    """The batch, the learning rate and the random numbers of a step are functions of its number."""

    config: Config
    run_dir: Path  # for a profiler's trace
    world: World
    engine: Engine
    data: Batches
    monitor: Monitor
    saver: Saver | None = None  # None: nothing is saved
    rebalancer: Rebalancer | None = None

    def __post_init__(self) -> None:
        self._passes = Passes(self.config, self.world, self.engine, self.monitor)

    def run(self, first_step: int, stop_requested: threading.Event | None = None) -> None:
        """Trains up to `train.steps`, or to the step in which `stop_requested` is set on any rank."""
        train, monitor = self.config.train, self.monitor
        held_out = self._held_out() if train.eval_every else None

        def must_stop() -> bool:  # a signal reaches the ranks at different moments, or only one of them
            return stop_requested is not None and self.world.any(stop_requested.is_set())

        if held_out is not None and first_step == 1 and self.config.model.is_trained():
            self._report_held_out_loss(0, held_out)
        skipped = 0
        for step in range(first_step, train.steps + 1):
            with self._profiler(step):
                skipped = 0 if self._train_step(step) else skipped + 1
            if skipped == train.max_skipped_steps:
                monitor.flush()
                self._finish_saving()
                raise JobError(
                    f"the gradient was not finite in {skipped} steps in a row, up to step {step} "
                    "(train.max_skipped_steps). Lower optimizer.lr, or look for a fault in the data or the weights"
                )
            stopping = must_stop()
            # A job that was told to stop has little time, and spends it on the save.
            if not stopping and held_out is not None and self._is_due(step, train.eval_every):
                self._report_held_out_loss(step, held_out)
                stopping = must_stop()
            if self.saver is not None:
                self.saver.check()
                if stopping or self._is_due(step, self.config.checkpoint.every):
                    self._save(self.saver, step, suspect=skipped > 0)
            if stopping and step < train.steps:
                self._finish_saving()
                monitor.message(f"Stopped and saved at step {step}. The same command resumes.")
                return
        self._finish_saving()

    def evaluate(self, batch: Batch) -> float:
        """The mean loss of its targets."""
        return float(self._global_mean(self._passes.evaluate(batch), batch))

    def release_graphs(self) -> None:
        """NCCL cannot close a communicator that a CUDA graph still uses. A later step captures them again."""
        self._passes.close()

    def _train_step(self, step: int) -> bool:
        """Returns whether the weights were updated."""
        engine, monitor, world = self.engine, self.monitor, self.world
        torch.manual_seed(int(np.random.SeedSequence([self.config.train.seed, step, world.rank]).generate_state(1)[0]))
        with monitor.phase("data"), blaming_input():  # the token cache is checked as it is read
            batch = self.data.batch(step)
        if self.rebalancer is not None:
            self.rebalancer.before_step(step, monitor)
        losses = self._passes.accumulate_gradients(batch)

        lr = learning_rate(self.config.optimizer, step, self.config.train.steps)
        with monitor.phase("optimizer"):
            mean_loss = self._global_mean(losses, batch)
            norm = engine.step(lr)
            updated = math.isfinite(norm)
            (update_balance if updated else _discard_loads)(engine.model)
        monitor.end_step(
            step,
            loss=mean_loss,
            grad_norm=norm,
            lr=lr,
            tokens=batch.tokens,
            skipped=not updated,
            epoch=self.data.epochs(step),
            micro_batches=batch.micro_batches,
        )
        return updated

    def _held_out(self) -> Batch | None:
        with blaming_input():
            return self.data.held_out()

    def _report_held_out_loss(self, step: int, batch: Batch) -> None:
        with self.monitor.paused():
            self.monitor.evaluation(step, self.evaluate(batch))

    def _save(self, saver: Saver, step: int, *, suspect: bool) -> None:
        with self.monitor.paused():
            self.monitor.flush()  # a checkpoint is never ahead of metrics.jsonl
            saver.save(step, suspect=suspect)

    def _finish_saving(self) -> None:
        if self.saver is not None:
            self.saver.wait()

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
