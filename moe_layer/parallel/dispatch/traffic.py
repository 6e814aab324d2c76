"""What dispatch has cost, counted without waiting for the device."""

import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.wire import Arrival

_TIMED_LAYERS = 4  # a CUDA graph times the waits of one layer in so many, since its events hold the GPU up
_MOST_SPANS = 256  # waiting to be read, so that memory stays flat if nobody asks for the figures


@dataclass
class DispatchStats:
    """One rank's traffic. Evaluation and recomputation count too, because they use the wire."""

    rows_sent: int = 0  # to other ranks, on the way to the experts
    pairs_sent: int = 0  # token-expert pairs bound for other ranks, before any drop; only counted dispatch knows them
    bytes_sent: int = 0  # to other ranks: out and back, forward and backward, ids and weights included
    peak_rows: int = 0  # the most that one layer received in one call, from this rank too
    dropped_rows: int = 0  # of this rank's, by `max_rows`
    seconds: float = 0.0  # packing, unpacking and waiting for the wire
    exposed_seconds: float = 0.0  # the waiting alone: the part of the exchange that nothing hides


class _Span(NamedTuple):
    start: torch.cuda.Event
    end: torch.cuda.Event
    counters: tuple[str, ...]


@dataclass(eq=False)
class CapturedTraffic:
    """What one replay of a CUDA graph sends. Python does not run then, so whoever replays it counts here."""

    stats: DispatchStats = field(default_factory=DispatchStats)
    spans: deque[_Span] = field(default_factory=deque)
    replays: int = 0  # that are not in the meter's figures yet


class TrafficMeter:
    """Shared by all layers of a model."""

    def __init__(self) -> None:
        self.stats = DispatchStats()
        self._spans: deque[_Span] = deque()
        self._graphs: list[CapturedTraffic] = []
        self._capturing = self._timing = False
        self._captured_waits = self._timed_waits = 0  # in all graphs so far

    @contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        self._timing = True
        try:
            with self._span(device, ("seconds",)):
                yield
        finally:
            self._timing = False

    def exposed(self, arrival: Arrival, device: torch.device, layer: int = 0) -> Arrival:
        """`arrival`, with the wait for it timed."""

        def timed() -> Tensor:
            if self._capturing:
                self._captured_waits += 1
                if layer % _TIMED_LAYERS:
                    return arrival()
                self._timed_waits += 1
            with self._span(device, ("exposed_seconds",) if self._timing else ("exposed_seconds", "seconds")):
                return arrival()

        return timed

    @contextmanager
    def capturing(self) -> Iterator[CapturedTraffic]:
        """Around the capture of a CUDA graph, whose replays then record the same events anew."""
        graph, outside = CapturedTraffic(), (self.stats, self._spans)
        self.stats, self._spans, self._capturing = graph.stats, graph.spans, True
        try:
            yield graph
            self._graphs.append(graph)
        finally:
            (self.stats, self._spans), self._capturing = outside, False

    def forget_graphs(self, graphs: Collection[CapturedTraffic]) -> None:
        """Counts their replays so far, which the device must have finished."""
        for graph in graphs:
            self._add_replays(graph)
        self._graphs = [graph for graph in self._graphs if graph not in graphs]

    def collect_finished(self) -> None:
        while self._spans and self._spans[0].end.query():
            self._add(self._spans.popleft())

    def take(self) -> DispatchStats:
        self.collect_finished()
        for graph in self._graphs:
            self._add_replays(graph)
        stats, self.stats = self.stats, DispatchStats()
        return stats

    @contextmanager
    def _span(self, device: torch.device, counters: tuple[str, ...]) -> Iterator[None]:
        if device.type == "cpu":
            began = time.perf_counter()
            yield
            self._count(counters, time.perf_counter() - began)
            return
        if torch.cuda.is_current_stream_capturing() and not self._capturing:  # in a graph of the user's
            yield
            return
        stream = torch.cuda.current_stream(device)
        start, end = (torch.cuda.Event(enable_timing=True, external=self._capturing) for _ in range(2))
        start.record(stream)
        yield
        end.record(stream)
        self._spans.append(_Span(start, end, counters))
        if len(self._spans) > _MOST_SPANS and not self._capturing:
            self.collect_finished()

    def _add_replays(self, graph: CapturedTraffic) -> None:
        """The last replay's times stand for all, and the layers that are timed for the others."""
        if graph.replays == 0 or (graph.spans and not graph.spans[-1].end.query()):
            return
        for span in graph.spans:
            self._add(span, graph.replays * self._captured_waits / self._timed_waits)
        self._count(("rows_sent",), graph.stats.rows_sent * graph.replays)
        self._count(("bytes_sent",), graph.stats.bytes_sent * graph.replays)
        self.stats.peak_rows, graph.replays = max(self.stats.peak_rows, graph.stats.peak_rows), 0

    def _add(self, span: _Span, times: float = 1) -> None:
        self._count(span.counters, times * span.start.elapsed_time(span.end) / 1000)

    def _count(self, counters: tuple[str, ...], amount: float) -> None:
        for counter in counters:
            setattr(self.stats, counter, getattr(self.stats, counter) + amount)


def meter_of(model: nn.Module) -> TrafficMeter | None:
    meters = (getattr(experts.dispatcher, "meter", None) for _, experts in routed_experts(model))
    return next((meter for meter in meters if isinstance(meter, TrafficMeter)), None)


def dispatch_stats(model: nn.Module) -> DispatchStats:
    """This rank's traffic in all layers since the last call; zeros at EP 1.

    It never waits for the device: time that the GPU has yet to spend is reported by the next call.
    """
    meter = meter_of(model)
    return DispatchStats() if meter is None else meter.take()
