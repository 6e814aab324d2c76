"""The training loop's one door to timing, metrics, wandb and the terminal."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.dispatch.traffic import DispatchStats, dispatch_stats
from moe_layer.parallel.rebalancing.rebalance import Move
from moe_layer.train.monitor.clock import Mark, StepClock
from moe_layer.train.monitor.config import WandbConfig
from moe_layer.train.monitor.display import Display
from moe_layer.train.monitor.flops import AttentionFlops, flops_per_token, peak_tflops
from moe_layer.train.monitor.metrics_file import MetricsFile, Record
from moe_layer.train.monitor.panels import INITIAL_EVAL_LOSS
from moe_layer.train.monitor.routing import RoutingReader
from moe_layer.train.monitor.step import Job, StepInFlight

if TYPE_CHECKING:
    from moe_layer.train.data import MicroBatch

_STEPS_BETWEEN_HEAT_MAPS = 50
_MOST_STEPS_UNWRITTEN = 2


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
        rank, world_size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if group is None and world_size > 1:
            group = dist.new_group(backend="gloo", timeout=timeout)
        peak = peak_tflops(torch.cuda.get_device_name(device), dtype) if device.type == "cuda" else None
        self._job = Job(device, rank, world_size, group, RoutingReader(model), flops_per_token(model), peak)
        self._attention, self._steps = AttentionFlops(model), steps
        self._experts = nn.ModuleList(experts for _, experts in routed_experts(model))  # quicker to search
        self._clock = StepClock(device)
        self._in_flight: deque[StepInFlight] = deque()
        self._traffic: list[DispatchStats] = []  # of the step in progress
        self._extras: Record = {}  # likewise
        self._logs: list[Callable[[Record], None]] = []
        self._display: Display | None = None
        with ExitStack() as stack:
            if rank == 0:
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
            self._advance(wait=False)
        self._cleanup.__exit__(kind, error, traceback)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times "data", "forward", "backward", "optimizer" or "rebalance". A phase may come several times in a step.

        A replayed CUDA graph is both passes, and is timed as "forward_backward".
        """
        if self._job.device.type == "cpu":
            self._advance(wait=False)
        with self._clock.span(name):
            yield
        if name.endswith("backward"):  # the device's queue is at its longest, and hides the writing
            self._advance(wait=False)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps an evaluation or a save out of the step time and the dispatch figures."""
        self._traffic.append(dispatch_stats(self._experts))
        with self._clock.span("pause"):
            yield
            if (during := dispatch_stats(self._experts)).bytes_sent:
                Mark(self._job.device).wait()  # or the next step would be charged for what is still running
                dispatch_stats(self._experts)
            else:
                self._traffic.append(during)  # the last step's time, which the device has only now spent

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
        if self._job.device.type == "cpu" or len(self._in_flight) >= _MOST_STEPS_UNWRITTEN:
            self._advance(wait=False)
        else:  # the device may be idle now, so the writing waits for the next backward
            self._leave_device(wait=False)
        values = {"step": step, "loss": loss, "grad_norm": grad_norm, "lr": lr, "tokens": tokens, "skipped": skipped}
        if epoch is not None:
            values["epoch"] = epoch
        values, self._extras = values | self._extras, {}
        with_loads = step in (1, self._steps) or step % _STEPS_BETWEEN_HEAT_MAPS == 0
        traffic, self._traffic = [*self._traffic, dispatch_stats(self._experts)], []
        attention = self._attention.of(micro_batches)
        self._in_flight.append(StepInFlight(self._job, self._clock, values, traffic, attention, with_loads))

    def rebalanced(self, moves: dict[str, Move]) -> None:
        """Adds what `rebalance` returned to the step in progress."""
        self._extras |= self._job.routing.move_metrics(moves)

    def evaluation(self, step: int, loss: Tensor | float) -> None:
        """Adds the held-out loss to the step that has just ended. Call it on every rank, and before `flush`.

        Step 0 has no line, so its loss goes into that of step 1.
        """
        if step == 0:
            self._extras[INITIAL_EVAL_LOSS] = float(loss)
        elif self._in_flight and self._in_flight[-1].values["step"] == step:
            self._in_flight[-1].values["eval_loss"] = float(loss)
        self.flush()
        if self._display:
            self._display.evaluation(step, float(loss))

    def message(self, text: str) -> None:
        if self._display:
            self._display.message(text)

    def flush(self) -> None:
        """Writes every step that has ended. Call it on every rank before a save, so that a resume finds no gap."""
        self._advance(wait=True)

    def close(self) -> None:
        with self._cleanup:
            self.flush()

    def _leave_device(self, wait: bool) -> None:
        for step in self._in_flight:
            if not step.leave_device(wait):
                break

    def _advance(self, wait: bool) -> None:
        self._leave_device(wait)
        while self._in_flight and self._in_flight[0].arrived(wait):
            step = self._in_flight.popleft()
            if self._logs:
                record = step.record()
                for write in self._logs:
                    write(record)
