"""A benchmark's results as a picture: a panel per workload, a bar per contender."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from moe_layer.bench.cases import FLOOR
from moe_layer.bench.results import Results, Row

_OURS, _PEER, _INK = "#1f6fd0", "#b4bac2", "#30363d"
_STYLE: Any = {"text.parse_math": False, "font.size": 10, "text.color": _INK, "axes.edgecolor": _PEER}


def save_chart(results: Results, path: Path) -> None:
    panels = [bars for rows in results.by_workload() if (bars := _bars(rows))]
    if not panels:
        raise ValueError(f"{path} was not drawn: no contender has a time beside the floor")
    columns = min(len(panels), 2)
    lines, tallest = math.ceil(len(panels) / columns), max(map(len, panels))
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(max(6 * columns, 8), 0.8 + lines * (0.9 + 0.3 * tallest)), layout="constrained")
        for number, bars in enumerate(panels):
            _draw(figure.add_subplot(lines, columns, number + 1), bars)
        device = results.environment.get("device", "an unknown device")
        figure.suptitle(f"Time as a multiple of the floor, {device}", weight="bold")
        figure.supxlabel("Dashed: the floor, the same FLOPs as dense GEMMs alone.  Tick: kernel time alone.", size=9)
        figure.savefig(path, dpi=130)


def _bars(rows: Sequence[Row]) -> list[Row]:
    bars = [row for row in rows if row.status == "ok" and row.over_floor and row.contender != FLOOR]
    return sorted(bars, key=lambda row: (row.variant, row.over_floor))


def _draw(axes: Axes, rows: Sequence[Row]) -> None:
    places, lengths = range(len(rows)), [row.over_floor or 0 for row in rows]
    bars = axes.barh(places, lengths, height=0.7, color=[_OURS if row.ours else _PEER for row in rows])
    axes.bar_label(bars, [f"{row.over_floor:.2f}×  {row.ms:.2f} ms" for row in rows], padding=6, size=9)
    for place, row in enumerate(rows):
        if row.kernels_over_floor and row.kernels_over_floor < lengths[place]:
            axes.vlines(row.kernels_over_floor, place - 0.35, place + 0.35, color=_INK, linewidth=1.2)
    axes.axvline(1, color=_INK, linestyle="--", linewidth=0.8)
    axes.set_yticks(places, [row.title for row in rows])
    axes.set_xlim(0, 1.38 * max(*lengths, 1))
    axes.invert_yaxis()
    axes.set_title(f"{rows[0].workload}\n{rows[0].shape}", loc="left", size=10)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
