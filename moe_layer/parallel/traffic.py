"""What dispatch has cost, counted without waiting for the device."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from moe_layer.nn.experts import routed_experts


@dataclass
class DispatchStats:
    """One rank's traffic. Evaluation and recomputation count too, because they use the wire."""

    rows_sent: int = 0  # to other ranks, on the way to the experts
    pairs_sent: int = 0  # token-expert pairs bound for other ranks, before any drop
    bytes_sent: int = 0  # to other ranks: out and back, forward and backward, ids and weights included
    peak_rows: int = 0  # the most that one layer received in one call, from this rank too
    dropped_rows: int = 0  # of this rank's, by `max_rows`
    seconds: float = 0.0  # packing, unpacking and waiting for the wire


class TrafficMeter:
    """Shared by all layers of a model."""

    def __init__(self) -> None:
        self.stats = DispatchStats()
        self._spans: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()

    @contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        if device.type == "cpu":
            began = time.perf_counter()
            yield
            self.stats.seconds += time.perf_counter() - began
            return
        stream = torch.cuda.current_stream(device)
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(stream)
        yield
        end.record(stream)
        self._spans.append((start, end))

    def collect_finished(self) -> None:
        while self._spans and self._spans[0][1].query():
            start, end = self._spans.popleft()
            self.stats.seconds += start.elapsed_time(end) / 1000

    def take(self) -> DispatchStats:
        self.collect_finished()
        stats, self.stats = self.stats, DispatchStats()
        return stats


def dispatch_stats(model: nn.Module) -> DispatchStats:
    """This rank's traffic in all layers since the last call; zeros at EP 1.

    It never waits for the device: time that the GPU has yet to spend is reported by the next call.
    """
    for _, experts in routed_experts(model):
        if isinstance(meter := getattr(experts.dispatcher, "meter", None), TrafficMeter):
            return meter.take()
    return DispatchStats()
