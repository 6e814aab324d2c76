"""What a person sees: live bars in a terminal, and plain lines in a log. No text is ever read as markup."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from moe_layer.train.console import SECONDS_BETWEEN_LINES
from moe_layer.train.monitor.metrics_file import Sample

_LINES_A_RUN = 20  # at least
_STEPS_THAT_SET_THE_PACE = 50
_FIGURES: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("loss", "loss", "{:.4f}".format),
    ("grad_norm", "grad norm", "{:.3g}".format),
    ("lr", "lr", "{:.2e}".format),
    ("tokens_per_s", "tokens/s", "{:,.0f}".format),
    ("mfu", "MFU", "{:.1%}".format),
    ("peak_memory_gib", "memory", "{:.1f} GiB".format),
    ("routing/imbalance", "imbalance", "{:.2f}".format),
    ("comm/rank_imbalance", "busiest rank", "{:.2f}".format),
)


class Display:
    """The run's progress. A line for every twentieth of the run stays on the screen, or in the log."""

    def __init__(self, steps: int, start_step: int) -> None:
        self._steps, self._start_step = steps, start_step
        self._started = self._printed = time.monotonic()
        self._step_ms: deque[float] = deque(maxlen=_STEPS_THAT_SET_THE_PACE)
        self._console = Console(highlight=False)
        self._live = None
        if self._console.is_interactive:
            self._live = Live(self._bar({"step": start_step}), console=self._console, refresh_per_second=4)
            self._live.start(refresh=True)

    def step(self, record: dict[str, Any]) -> None:
        step, now = record["step"], time.monotonic()
        if step > self._start_step + 1:  # the first one compiles
            self._step_ms.append(record["time/step_ms"])
        if record.get("rebalance/experts_moved"):
            self._print(Text.assemble(self._counter(step), "  ", _move(record)))
        if self._live:
            self._live.update(Group(self._bar(record), _figures(record)))
        overdue = not self._live and now - self._printed >= SECONDS_BETWEEN_LINES
        milestone = step in (self._start_step + 1, self._steps) or step % max(1, self._steps // _LINES_A_RUN) == 0
        if overdue or milestone or record.get("skipped"):
            self._print(
                Text.assemble(self._counter(step), "  ", _figures(record), (self._time_left(step, "  "), "dim"))
            )
            self._printed = now

    def evaluation(self, step: int, loss: float, by_source: Mapping[str, float]) -> None:
        sources = "".join(f"  {name} {value:.4f}" for name, value in by_source.items())
        self._print(Text.assemble(self._counter(step), "  ", (f"held-out loss {loss:.4f}", "bold green"), sources))

    def samples(self, step: int, samples: list[Sample]) -> None:
        """Quoted and escaped, since a model may write anything, a terminal's control codes included."""
        for prompt, completion in samples:
            self._print(Text.assemble(self._counter(step), "  ", (f"{prompt!r} -> ", "dim"), repr(completion)))

    def message(self, text: str) -> None:
        self._print(Text(text))

    def close(self) -> None:
        if self._live:
            self._live.transient = True
            self._live.stop()

    def _print(self, text: Text) -> None:
        if self._live:
            self._console.print(text)
        else:
            print(text.plain, flush=True)

    def _counter(self, step: int) -> Text:
        return Text(f"step {step:>{len(str(self._steps))}}/{self._steps}", "cyan")

    def _time_left(self, step: int, separator: str) -> str:
        """Goes by the median step, so that one which captures a graph or moves experts does not sway it."""
        if not self._step_ms or step >= self._steps:
            return ""
        seconds = statistics.median(self._step_ms) / 1e3 * (self._steps - step)
        return f"{separator}{timedelta(seconds=round(seconds))} left"

    def _bar(self, record: dict[str, Any]) -> RenderableType:
        step = record["step"]
        clock = f"{timedelta(seconds=round(time.monotonic() - self._started))}{self._time_left(step, ', ')}"
        row = Table.grid(Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True), padding=(0, 2), expand=True)
        row.add_row(self._counter(step), ProgressBar(self._steps, step), Text(clock, "dim"))
        return row


def _figures(record: dict[str, Any]) -> Text:
    parts = [
        Text.assemble((f"{label} ", "dim"), (spell(record[key]), "" if math.isfinite(record[key]) else "bold red"))
        for key, label, spell in _FIGURES
        if key in record
    ]
    if record.get("skipped"):
        parts.append(Text("skipped", "bold red"))
    return Text("  ").join(parts)


def _move(record: dict[str, Any]) -> str:
    layers = record["layer_experts_moved"]
    return (
        f"moved {record['rebalance/experts_moved']} experts in {sum(map(bool, layers))} of {len(layers)} layers, where "
        f"the busiest rank goes from {record['rebalance/before']:.2f} to {record['rebalance/after']:.2f} times the mean"
    )
