"""Times a step on the device's own timeline, without waiting for the device."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from moe_layer.core.checks import require_one_of

PHASES = ("data", "forward", "backward", "forward_backward", "optimizer", "rebalance")


class Mark:
    """The moment at which the device gets through the work that it has been given so far."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event: Any = None
        if device.type == "cuda":
            self._event = torch.cuda.Event(enable_timing=True)
            self._event.record(torch.cuda.current_stream(device))

    def reached(self) -> bool:
        return self._event is None or self._event.query()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def ms_since(self, start: "Mark") -> float:
        return 1e3 * (self._seconds - start._seconds) if self._event is None else start._event.elapsed_time(self._event)


@dataclass
class Lap:
    """The marks of one step."""

    start: Mark
    spans: list[tuple[str, Mark, Mark]] = field(default_factory=list)

    def milliseconds(self, end: Mark) -> dict[str, float]:
        """Each phase and the whole step, less its pauses. `end` must have been reached."""
        times = dict.fromkeys((*PHASES, "pause"), 0.0)
        for name, start, stop in self.spans:
            times[name] += stop.ms_since(start)
        return {"step": end.ms_since(self.start) - times.pop("pause"), **times}


class StepClock:
    """A step runs from the end of the one before, so time spent between phases, logging included, is counted."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lap: Lap | None = None

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        require_one_of("phase", name, (*PHASES, "pause"))
        start = Mark(self._device)
        lap = self._lap = self._lap or Lap(start)
        with torch.profiler.record_function(name):
            yield
        lap.spans.append((name, start, Mark(self._device)))

    def end_step(self) -> tuple[Lap, Mark]:
        end = Mark(self._device)
        lap, self._lap = self._lap or Lap(end), Lap(end)
        return lap, end
