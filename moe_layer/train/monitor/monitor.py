"""The training loop's one door to timing, metrics, dashboards and the terminal."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from datetime import timedelta
from pathlib import Path
from types import MappingProxyType, TracebackType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.metrics import Record, StepMeter
from moe_layer.train.monitor import metrics_file
from moe_layer.train.monitor.config import WandbConfig, require_tensorboard
from moe_layer.train.monitor.display import Display
from moe_layer.train.monitor.metrics_file import BEFORE_TRAINING, MetricsFile, Sample
from moe_layer.train.monitor.panels import SOURCE_EPOCH, SOURCE_EVAL_LOSS

if TYPE_CHECKING:
    from moe_layer.train.data import MicroBatch

_STEPS_BETWEEN_HEAT_MAPS = 50
_NONE: Mapping[str, float] = MappingProxyType({})


class Monitor:
    """Make one on every rank, and use it in a `with`. Rank 0 alone writes and prints.

    Nothing in a step waits. Its figures are picked up during a later one, once the device and the other ranks have
    delivered them, or at `flush`.
    """

    def __init__(
        self,
        run_dir: str | Path,
        model: nn.Module,
        *,
        device: torch.device,
        steps: int,
        start_step: int = 0,
        wandb: WandbConfig | None = None,
        tensorboard: bool = False,
        config: dict[str, Any] | None = None,
        dtype: torch.dtype = torch.float32,
        timeout: timedelta | None = None,
        group: dist.ProcessGroup | None = None,  # of all ranks, for the monitor alone; None: a new one on gloo
    ) -> None:
        wandb = wandb or WandbConfig()
        wandb.check()
        if tensorboard:
            require_tensorboard()
        self._meter = meter = StepMeter(model, self._write, device=device, dtype=dtype, timeout=timeout, group=group)
        self.phase, self.paused, self.rebalanced = meter.phase, meter.paused, meter.rebalanced
        self._steps, self._start_step, self._run_dir = steps, start_step, Path(run_dir)
        self._dashboards: list[Callable[[Record, list[Sample]], None]] = []
        self._samples: dict[int, list[Sample]] = {}  # by step, until the dashboards get that step
        self._samples_file: MetricsFile | None = None
        self._display: Display | None = None
        with ExitStack() as stack:
            if meter.rank == 0:
                self._metrics_file = MetricsFile(self._run_dir / metrics_file.FILE_NAME, start_step)
                stack.callback(self._metrics_file.close)
                if wandb.enabled:
                    from moe_layer.train.monitor.wandb_log import WandbLog

                    log = WandbLog(wandb, self._run_dir, config or {}, resumed=start_step > 0)
                    self._dashboards.append(log.write)
                    stack.push(lambda kind, *_: log.close(failed=kind is not None))
                if tensorboard:
                    from moe_layer.train.monitor.tensorboard_log import TensorBoardLog

                    self._dashboards.append(
                        stack.enter_context(closing(TensorBoardLog(self._run_dir, start_step))).write
                    )
                self._display = stack.enter_context(closing(Display(steps, start_step)))
            self._cleanup = stack.pop_all()

    def __enter__(self) -> "Monitor":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
            return
        with suppress(RuntimeError):  # the device or a rank may be gone, and the first error is the one to report
            self._meter.poll()
        self._cleanup.__exit__(kind, error, traceback)

    def end_step(
        self,
        step: int,
        *,
        loss: Tensor | float,
        grad_norm: Tensor | float,
        lr: float,
        tokens: int,
        skipped: Tensor | bool = False,
        epoch: float | None = None,
        source_epochs: Mapping[str, float] = _NONE,
        micro_batches: Sequence["MicroBatch"] = (),
        own_columns: slice = slice(None),
    ) -> None:
        """Call it after `update_balance`. `loss` and `tokens` are those of the global batch.

        `micro_batches` are this rank's, on the host. Their documents say how much work attention had. Ranks
        that split the same sequences each count their `own_columns` of them.
        """
        self._meter.add({"loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": tokens, "skipped": skipped})
        if epoch is not None:
            self._meter.add({"epoch": epoch})
        self._meter.add({f"{SOURCE_EPOCH}/{name}": each for name, each in source_epochs.items()})
        for micro in micro_batches:
            mask = None if micro.mask is None else micro.mask[:, own_columns]
            self._meter.count_tokens(micro.position_ids[:, own_columns], mask)
        self._meter.end_step(step, with_loads=step in (1, self._steps) or step % _STEPS_BETWEEN_HEAT_MAPS == 0)

    def evaluation(self, step: int, loss: Tensor | float, by_source: Mapping[str, float] = _NONE) -> None:
        """Adds the held-out loss to the step that has just ended. Call it on every rank, and before `flush`."""
        losses = {"eval_loss": float(loss)} | {f"{SOURCE_EVAL_LOSS}/{name}": each for name, each in by_source.items()}
        if step == 0:
            self._meter.add({BEFORE_TRAINING + name: value for name, value in losses.items()})
        else:
            self._meter.amend(step, losses)
        self.flush()
        if self._display:
            self._display.evaluation(step, float(loss), by_source)

    def samples(self, step: int, samples: list[Sample]) -> None:
        """Shows and keeps what the model wrote after the step that has just ended. Call it before `evaluation`."""
        if self._display is None:
            return
        if self._samples_file is None:
            file = MetricsFile(self._run_dir / metrics_file.SAMPLES_FILE_NAME, self._start_step)
            self._samples_file = self._cleanup.enter_context(closing(file))
        for sample in samples:
            self._samples_file.write({"step": step, **sample._asdict()})
        self._samples[step] = samples
        self._display.samples(step, samples)

    def message(self, text: str) -> None:
        if self._display:
            self._display.message(text)

    def flush(self) -> None:
        """Writes every step that has ended. Call it on every rank before a save, so that a resume finds no gap."""
        self._meter.flush()

    def close(self) -> None:
        with self._cleanup:
            self.flush()

    def _write(self, record: Record) -> None:
        record["skipped"] = int(record["skipped"])
        self._metrics_file.write(record)
        rows = {0: {"step": 0}} if 0 in self._samples else {}  # step 0 may have samples and no metric
        for step, row in (rows | {row["step"]: row for row in metrics_file.with_step_0(record)}).items():
            samples = self._samples.pop(step, [])
            for write in self._dashboards:
                write(row, samples)
        if self._display:
            self._display.step(record)
