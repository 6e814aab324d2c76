"""A benchmark's results: as a table to read, and as JSON and CSV to keep."""

import csv
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from moe_layer.bench.cases import FLOOR
from moe_layer.bench.timing import Kernel
from moe_layer.core.checks import require

FORMAT = 1
_NESTED = ("rounds", "errors", "kernels")  # left out of the CSV


@dataclass
class Row:
    """`docs/performance.md` describes each field. None: not measured."""

    workload: str
    shape: str
    contender: str
    label: str
    ours: bool
    scope: str = "block"
    routing: str = "even"
    passes: str = "both"
    status: str = "ok"  # or "wrong", "failed", "unavailable"
    ms: float | None = None
    spread: float | None = None
    tflops: float | None = None
    over_floor: float | None = None
    over_even: float | None = None
    over_block: float | None = None
    kernel_ms: float | None = None
    kernels_over_floor: float | None = None
    launches: int | None = None
    kept_mib: float | None = None
    peak_mib: float | None = None
    error: float | None = None
    repeatable: bool | None = None
    first_call_s: float | None = None
    notes: list[str] = field(default_factory=list)
    rounds: list[float] = field(default_factory=list)
    errors: dict[str, float] = field(default_factory=dict)
    kernels: list[Kernel] = field(default_factory=list)

    @property
    def variant(self) -> str:
        """What sets it apart from the block's forward and backward on even routing."""
        return ", ".join(
            word for word in (self.scope, self.routing, self.passes) if word not in ("block", "even", "both")
        )

    @property
    def title(self) -> str:
        return f"{self.label} ({self.variant})" if self.variant else self.label


@dataclass
class Results:
    command: str
    environment: dict[str, str]
    rows: list[Row] = field(default_factory=list)

    def by_workload(self) -> list[list[Row]]:
        names = dict.fromkeys(row.workload for row in self.rows)
        return [[row for row in self.rows if row.workload == name] for name in names]


def add_ratios(rows: Sequence[Row]) -> None:
    """Sets the rows of one workload against each other."""
    times = {(row.contender, row.scope, row.routing, row.passes): row.ms for row in rows}
    for row in rows:
        floor = times.get((FLOOR, "block", "even", row.passes))
        row.over_floor, row.kernels_over_floor = _ratio(row.ms, floor), _ratio(row.kernel_ms, floor)
        if row.routing != "even":
            row.over_even = _ratio(row.ms, times.get((row.contender, row.scope, "even", row.passes)))
        if row.scope != "block":
            row.over_block = _ratio(row.ms, times.get((row.contender, "block", row.routing, row.passes)))


def _ratio(value: float | None, base: float | None) -> float | None:
    return value / base if value and base else None


_COLUMNS = {
    "ms": ("ms", ".3f"),
    "over_floor": ("/floor", ".3f"),
    "over_even": ("/even", ".3f"),
    "over_block": ("/block", ".3f"),
    "spread": ("spread", ".0%"),
    "tflops": ("TFLOP/s", ".0f"),
    "kernel_ms": ("kernel ms", ".3f"),
    "kernels_over_floor": ("/floor", ".3f"),
    "launches": ("launches", "d"),
    "kept_mib": ("kept MiB", ".0f"),
    "peak_mib": ("peak MiB", ".0f"),
    "error": ("error", ".1e"),
    "repeatable": ("repeats", ""),
    "first_call_s": ("first call s", ".1f"),
}


def table(rows: Sequence[Row], *, kernels: bool = False) -> str:
    """One workload's rows, then their notes, then their kernels if asked for."""
    timed = [row for row in rows if row.ms is not None]
    shown = {name: column for name, column in _COLUMNS.items() if any(getattr(row, name) is not None for row in timed)}
    cells = [["", *(heading for heading, _ in shown.values())]]
    cells += [[row.title, *(_cell(getattr(row, name), form) for name, (_, form) in shown.items())] for row in timed]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = [f"{rows[0].workload}: {rows[0].shape}"]
    lines += ["  ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]).rstrip() for first, *rest in cells]
    lines += _notes(rows)
    for row in timed if kernels else ():
        lines += [f"  {row.title}", *(f"  {ms:9.3f} ms {calls:4.3g}×  {name[:90]}" for name, calls, ms in row.kernels)]
    return "\n".join(lines)


def _cell(value: float | bool | None, form: str) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return "" if value is None else format(value, form)


def _notes(rows: Sequence[Row]) -> Iterator[str]:
    """A note that several of a contender's rows share stands once."""
    holders: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        for note in row.notes:
            holders.setdefault((row.label, note if row.ms else f"{row.status}: {note}"), []).append(row)
    for (label, note), noted in holders.items():
        everywhere = len(noted) == sum(row.label == label for row in rows)
        where = "" if everywhere else f" ({'; '.join(row.variant or 'block' for row in noted)})"
        yield f"* {label}{where}: {note}"


def save_json(results: Results, path: Path) -> None:
    path.write_text(json.dumps({"format": FORMAT, **asdict(results)}, indent=1, allow_nan=False) + "\n", "utf-8")


def load_json(path: Path) -> Results:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT:
            raise ValueError(f"its format is {stored['format']}, and this release reads up to {FORMAT}")
        return Results(stored["command"], dict(stored["environment"]), [_stored_row(row) for row in stored["rows"]])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} does not hold the results of `moe-layer bench --json`: {error!r}") from None


def _stored_row(stored: dict[str, Any]) -> Row:
    row = Row(**{**stored, "kernels": [Kernel(*kernel) for kernel in stored["kernels"]]})
    for name in _COLUMNS:
        require(isinstance(getattr(row, name), int | float | None), name, "a number", getattr(row, name))
    return row


def save_csv(results: Results, path: Path) -> None:
    names = [column.name for column in fields(Row) if column.name not in _NESTED]
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["format", "device", *names])
        for row in results.rows:
            values = ["; ".join(row.notes) if name == "notes" else getattr(row, name) for name in names]
            writer.writerow(map(_inert, [FORMAT, results.environment.get("device"), *values]))


def _inert(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
