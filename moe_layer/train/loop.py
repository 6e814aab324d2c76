"""The training loop."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.nn.balance import update_balance
from moe_layer.nn.layer import moe_layers
from moe_layer.train.checkpoint.saver import Saver
from moe_layer.train.data import Batch, HeldOutSet
from moe_layer.train.data.config import ONLY_SOURCE
from moe_layer.train.data.notes import describe_epochs
from moe_layer.train.data.prefetch import Prefetcher
from moe_layer.train.engines.engine import Engine
from moe_layer.train.errors import DivergedError, blaming_input
from moe_layer.train.launch.world import World
from moe_layer.train.monitor import Monitor
from moe_layer.train.passes import Passes
from moe_layer.train.rebalancing import Rebalancer
from moe_layer.train.samples import Sampler
from moe_layer.train.schedule import learning_rate
from moe_layer.train.settings.config import Config


class Batches(Protocol):
    """What the loop asks of its data. A subclass need only have `batch`, which is called from another thread."""

    def batch(self, step: int) -> Batch: ...

    def held_out_sets(self) -> dict[str, HeldOutSet]:
        return {}

    def epochs(self, step: int) -> float | None:
        return None

    def source_epochs(self, step: int) -> dict[str, float]:
        return {}


class Evaluation(NamedTuple):
    loss: float  # of a mix: the sources' losses, weighted as in training
    targets: int
    by_source: dict[str, float]  # empty unless the data is a mix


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
    sampler: Sampler | None = None

    def __post_init__(self) -> None:
        self._passes = Passes(self.config, self.world, self.engine, self.monitor)
        self._batches = Prefetcher(self.data.batch)

    def run(self, first_step: int, stop_requested: threading.Event | None = None) -> None:
        """Trains up to `train.steps`, or to the step in which `stop_requested` is set on any rank."""
        train = self.config.train
        if epochs := self.data.source_epochs(train.steps):
            self.monitor.message(describe_epochs(epochs, train.steps))
        if train.eval_every and first_step == 1 and self.config.model.is_trained():
            self._report_evaluation(0)
        elif self.sampler is not None:  # a model that cannot generate then fails before any training is lost
            with self.monitor.paused():
                self.sampler()
        with closing(self._batches):
            self._run_steps(first_step, stop_requested)

    def evaluate(self, batch: Batch) -> float:
        """Returns the mean loss of its targets."""
        return float(self._global_mean(self._passes.evaluate(batch), batch))

    def evaluate_held_out(self) -> Evaluation | None:
        """Returns None if nothing is held out."""
        if not (sets := self._held_out_sets):
            return None
        losses = {name: self.evaluate(each.batch) for name, each in sets.items()}
        shares = [each.share for each in sets.values()]
        mean = np.average(list(losses.values()), weights=shares if any(shares) else None)
        losses.pop(ONLY_SOURCE, None)
        return Evaluation(float(mean), sum(each.batch.targets for each in sets.values()), losses)

    def report_samples(self, step: int) -> None:
        if self.sampler is not None:
            self.release_graphs()  # generating needs their memory
            self.monitor.samples(step, self.sampler())

    def release_graphs(self) -> None:
        """NCCL cannot close a communicator that a CUDA graph still uses. A later step captures them again."""
        self._passes.close()

    def close(self) -> None:
        """Ends a run that all ranks have finished together, so that the next can have its memory."""
        self.release_graphs()
        self.engine.close()

    def _run_steps(self, first_step: int, stop_requested: threading.Event | None) -> None:
        train, monitor = self.config.train, self.monitor

        def must_stop() -> bool:  # a signal reaches the ranks at different moments, or only one of them
            return stop_requested is not None and self.world.any(stop_requested.is_set())

        skipped = 0
        for step in range(first_step, train.steps + 1):
            with self._profiler(step):
                skipped = 0 if self._train_step(step) else skipped + 1
            if skipped == train.max_skipped_steps:
                monitor.flush()
                self._finish_saving()
                raise DivergedError(
                    f"the gradient was not finite in {skipped} steps in a row, up to step {step} "
                    "(train.max_skipped_steps). Lower optimizer.lr, or look for a fault in the data or the weights"
                )
            stopping = must_stop()
            # A job that was told to stop has little time, and spends it on the save.
            if not stopping and self._evaluates_after(step):
                self._report_evaluation(step)
                stopping = must_stop()
            if self.saver is not None:
                self.saver.check()
                if stopping or self.saver.is_due(step):
                    self._save(self.saver, step, suspect=skipped > 0)
            if stopping and step < train.steps:
                self._finish_saving()
                monitor.message(f"Stopped and saved at step {step}. The same command resumes.")
                return
        self._finish_saving()

    def _train_step(self, step: int) -> bool:
        """Returns whether the weights were updated."""
        engine, monitor, world = self.engine, self.monitor, self.world
        torch.manual_seed(int(np.random.SeedSequence([self.config.train.seed, step, world.rank]).generate_state(1)[0]))
        with monitor.phase("data"), blaming_input():  # the token cache is checked as it is read
            batch = self._batches.take(step)
        if self.rebalancer is not None:
            self.rebalancer.before_step(step, monitor)
        losses = self._passes.accumulate_gradients(batch)
        self._batches.prepare(step + 1)  # now, since the host is about to wait for the device

        lr = learning_rate(self.config.optimizer, step, self.config.train.steps)
        with monitor.phase("optimizer"):
            mean_loss = self._global_mean(losses, batch)
            norm = engine.step(lr)
            updated = math.isfinite(norm)
            (update_balance if updated else _discard_loads)(engine.model)
        cp = self.config.parallel.cp_size
        monitor.end_step(
            step,
            loss=mean_loss,
            grad_norm=norm,
            lr=lr,
            tokens=batch.tokens,
            skipped=not updated,
            epoch=self.data.epochs(step),
            source_epochs=self.data.source_epochs(step),
            micro_batches=batch.micro_batches,
            own_columns=slice(world.rank % cp, None, cp),
        )
        return updated

    @cached_property
    def _held_out_sets(self) -> dict[str, HeldOutSet]:
        with blaming_input():
            return self.data.held_out_sets()

    def _report_evaluation(self, step: int) -> None:
        with self.monitor.paused():
            self.report_samples(step)
            if (evaluation := self.evaluate_held_out()) is not None:
                self.monitor.evaluation(step, evaluation.loss, evaluation.by_source)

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

    def _evaluates_after(self, step: int) -> bool:
        train = self.config.train
        return train.eval_every > 0 and (step % train.eval_every == 0 or step == train.steps)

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
