"""Turns each training step into a record, without making the step wait."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.metrics.clock import Mark, StepClock
from moe_layer.metrics.flops import AttentionFlops, flops_per_token, peak_tflops
from moe_layer.metrics.in_flight import Constants, StepInFlight, Work
from moe_layer.metrics.record import Record
from moe_layer.metrics.routing import RoutingReader
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.dispatch.traffic import dispatch_stats
from moe_layer.parallel.ranks import new_host_group
from moe_layer.parallel.rebalancing.rebalance import Move

_MOST_STEPS_IN_FLIGHT = 2


class StepMeter:
    """Make one on every rank, and make the same calls on each. Rank 0 passes each step's record to `on_record`.

    That happens during a later step, once the device and the other ranks have delivered their figures, or at `flush`.
    """

    def __init__(
        self,
        model: nn.Module,
        on_record: Callable[[Record], None],
        *,
        device: torch.device,
        dtype: torch.dtype = torch.float32,  # of the GEMMs, which sets the peak for MFU
        timeout: timedelta | None = None,
        group: dist.ProcessGroup | None = None,  # of all ranks, for the meter alone; None: a new one on gloo
    ) -> None:
        self.rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if group is None and ranks > 1:
            group = new_host_group(timeout)
        peak = peak_tflops(torch.cuda.get_device_name(device), dtype) if device.type == "cuda" else None
        self._constants = Constants(device, self.rank, ranks, group, RoutingReader(model), flops_per_token(model), peak)
        self._on_record, self._device = on_record, device
        self._attention = AttentionFlops(model)
        self._experts = nn.ModuleList(experts for _, experts in routed_experts(model))  # quicker to search
        self._clock = StepClock(device)
        self._in_flight: deque[StepInFlight] = deque()
        self._work = Work()  # of the step in progress
        self._added: Record = {}  # to the step in progress

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times "data", "forward", "backward", "optimizer" or "rebalance". A phase may come several times in a step.

        Where the two passes cannot be told apart, as in a CUDA graph, they are timed as "forward_backward".
        """
        if self._device.type == "cpu":
            self.poll()
        with self._clock.span(name):
            yield
        if name.endswith("backward"):  # the device's queue is at its longest, and hides the writing
            self.poll()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keeps an evaluation or a save out of the step time and the dispatch figures."""
        self._work.traffic.append(dispatch_stats(self._experts))
        with self._clock.span("pause"):
            yield
            if (during := dispatch_stats(self._experts)).bytes_sent:
                Mark(self._device).wait()  # or the next step would be charged for what is still running
                dispatch_stats(self._experts)
            else:
                self._work.traffic.append(during)  # the last step's time, which the device has only now spent

    def count_tokens(self, position_ids: Tensor, mask: Tensor | None = None) -> None:
        """Counts one of this rank's micro-batches, on the host or the device. `mask` is false for padding.

        Positions start at 0 in each document, and so say how much work attention has.
        """
        real = torch.ones_like(position_ids, dtype=torch.bool) if mask is None else mask.bool()
        self._work.counts.append(torch.stack([real.sum(), self._attention.of(position_ids, real)]))

    def add(self, values: Record) -> None:
        """Adds numbers, or scalar tensors on any device, to the record of the step in progress."""
        self._added |= values

    def rebalanced(self, moves: dict[str, Move]) -> None:
        """Adds what `rebalance` returned to the step in progress."""
        self.add(self._constants.routing.move_metrics(moves))

    def end_step(self, step: int, *, with_loads: bool = False) -> None:
        """Call it after `update_balance`. `with_loads` adds the load of every expert to the record."""
        if self._device.type == "cpu" or len(self._in_flight) >= _MOST_STEPS_IN_FLIGHT:
            self.poll()
        else:  # the device may be idle now, so the writing waits for the next backward
            self._leave_device(wait=False)
        values, self._added = {"step": step} | self._added, {}
        work, self._work = self._work, Work()
        work.traffic.append(dispatch_stats(self._experts))
        self._in_flight.append(StepInFlight(self._constants, self._clock, values, work, with_loads))

    def amend(self, step: int, values: Record) -> None:
        """Adds numbers to the step that has just ended, unless its record has been passed on already."""
        if self._in_flight and self._in_flight[-1].values["step"] == step:
            self._in_flight[-1].values |= values

    def poll(self) -> None:
        """Passes on the records that are ready. It never waits, so one rank may call it alone."""
        self._advance(wait=False)

    def flush(self) -> None:
        """Waits for every step that has ended, and passes on its record."""
        self._advance(wait=True)

    def _leave_device(self, wait: bool) -> None:
        for step in self._in_flight:
            if not step.leave_device(wait):
                break

    def _advance(self, wait: bool) -> None:
        self._leave_device(wait)
        while self._in_flight and self._in_flight[0].arrived(wait):
            step = self._in_flight.popleft()
            if self.rank == 0:
                self._on_record(step.record())
