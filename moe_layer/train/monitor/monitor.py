"""The training loop's one door to timing, metrics, wandb and the terminal."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.metrics import Record, StepMeter
from moe_layer.train.monitor.config import WandbConfig
from moe_layer.train.monitor.display import Display
from moe_layer.train.monitor.metrics_file import MetricsFile
from moe_layer.train.monitor.panels import INITIAL_EVAL_LOSS

if TYPE_CHECKING:
    from moe_layer.train.data import MicroBatch

_STEPS_BETWEEN_HEAT_MAPS = 50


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
        config: dict[str, Any] | None = None,
        dtype: torch.dtype = torch.float32,
        timeout: timedelta | None = None,
        group: dist.ProcessGroup | None = None,  # of all ranks, for the monitor alone; None: a new one on gloo
    ) -> None:
        wandb = wandb or WandbConfig()
        wandb.check()
        self._meter = meter = StepMeter(model, self._write, device=device, dtype=dtype, timeout=timeout, group=group)
        self.phase, self.paused, self.rebalanced = meter.phase, meter.paused, meter.rebalanced
        self._steps = steps
        self._logs: list[Callable[[Record], None]] = []
        self._display: Display | None = None
        with ExitStack() as stack:
            if meter.rank == 0:
                metrics = MetricsFile(Path(run_dir), start_step)
                self._logs.append(metrics.write)
                stack.callback(metrics.close)
                if wandb.enabled:
                    from moe_layer.train.monitor.wandb_log import WandbLog

                    log = WandbLog(wandb, Path(run_dir), config or {}, resumed=start_step > 0)
                    self._logs.append(log.write)
                    stack.push(lambda kind, *_: log.close(failed=kind is not None))
                self._display = Display(steps, start_step)
                self._logs.append(self._display.step)
                stack.callback(self._display.close)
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
        micro_batches: Sequence["MicroBatch"] = (),
    ) -> None:
        """Call it after `update_balance`. `loss` and `tokens` are those of the global batch.

        `micro_batches` are this rank's, on the host. Their documents say how much work attention had.
        """
        self._meter.add({"loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": tokens, "skipped": skipped})
        if epoch is not None:
            self._meter.add({"epoch": epoch})
        for micro in micro_batches:
            self._meter.count_tokens(micro.position_ids, micro.mask)
        self._meter.end_step(step, with_loads=step in (1, self._steps) or step % _STEPS_BETWEEN_HEAT_MAPS == 0)

    def evaluation(self, step: int, loss: Tensor | float) -> None:
        """Adds the held-out loss to the step that has just ended. Call it on every rank, and before `flush`.

        Step 0 has no line, so its loss goes into that of step 1.
        """
        if step == 0:
            self._meter.add({INITIAL_EVAL_LOSS: float(loss)})
        else:
            self._meter.amend(step, {"eval_loss": float(loss)})
        self.flush()
        if self._display:
            self._display.evaluation(step, float(loss))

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
        for write in self._logs:
            write(record)
