"""The report's picture: a row of panels for each section."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.colors import BoundaryNorm, ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from moe_layer.train.monitor import heat_map
from moe_layer.train.monitor.history import Run
from moe_layer.train.monitor.panels import SECTIONS, Panel

_COLUMNS = 5
_MOST_HEAT_MAPS = 6
_RUNS_IN_A_LINE = 5  # of the legend
_MOST_POINTS = 1000  # in a line; a longer one is averaged in bins
_DASHES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))
_STYLE: Any = {
    "text.parse_math": False,  # a run's name may hold dollar signs
    "text.usetex": False,
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "0.6",
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "grid.color": "0.92",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "lines.linewidth": 1.2,
}
Cell = tuple[Panel, list[Run]]


def save_report(runs: list[Run], output: Path) -> None:
    with matplotlib.rc_context(_STYLE):
        draw_report(runs).savefig(output, dpi=110)


def draw_report(runs: list[Run]) -> Figure:
    """One run's colours tell its lines and layers apart. Several runs get a colour each, and their layers' mean."""
    sections = {title: cells for title, panels in SECTIONS.items() if (cells := _cells(panels, runs))}
    if not any(np.any(values) for run in runs for key, (_, values) in run.series.items() if key.startswith("comm/")):
        sections.pop("Communication", None)  # one rank
    heights = [math.ceil(len(cells) / _COLUMNS) for cells in sections.values()]
    top = 0.05 + 0.1 * math.ceil(len(runs) / _RUNS_IN_A_LINE)
    figure = Figure(figsize=(3.3 * _COLUMNS, 2.6 * (top + sum(heights))), layout="constrained")
    header, *rows = figure.subfigures(len(sections) + 1, height_ratios=[top, *heights], squeeze=False)[:, 0]
    if len(runs) == 1:
        header.text(0.004, 0.5, runs[0].name, fontsize=14, fontweight="bold", va="center")
    else:
        handles = [Line2D([], [], color=_colour(index, len(runs)), linewidth=3) for index in range(len(runs))]
        header.legend(handles, [run.name for run in runs], loc="center left", ncols=_RUNS_IN_A_LINE, fontsize=11)
    for row, height, (title, cells) in zip(rows, heights, sections.items(), strict=True):
        row.suptitle(title, x=0.004, ha="left", fontsize=12, fontweight="bold", color="0.35")
        grid = row.add_gridspec(height, math.ceil(len(cells) / height))
        for index, (panel, shown) in enumerate(cells):
            axes = row.add_subplot(grid[index])
            if panel.kind == "heat map":
                _draw_heat_map(axes, panel, shown[0], named=len(runs) > 1)
            else:
                _draw_curves(axes, panel, shown)
    return figure


def _colour(run: int, runs: int) -> Any:
    """The usual cycle has only ten colours."""
    return f"C{run}" if runs <= 10 else matplotlib.colormaps["turbo"](run / (runs - 1))


def _cells(panels: tuple[Panel, ...], runs: list[Run]) -> list[Cell]:
    """A panel that no run has logged, such as MFU on a CPU, is left out."""
    cells: list[Cell] = []
    for panel in panels:
        if panel.kind == "heat map":
            cells += [(panel, [run]) for run in runs if run.loads] if len(runs) <= _MOST_HEAT_MAPS else []
        elif panel.kind == "sources":
            cells += [(each, runs) for each in _by_source(panel, runs)]
        elif any(key in run.series for key in panel.metrics for run in runs):
            cells.append((panel, runs))
    return cells


def _by_source(panel: Panel, runs: list[Run]) -> list[Panel]:
    """One run's sources share a panel. Where colours tell runs apart, each source has its own."""
    prefix = f"{next(iter(panel.metrics))}/"
    names = {key: key.removeprefix(prefix) for run in runs for key in sorted(run.series) if key.startswith(prefix)}
    if len(runs) == 1:
        return [replace(panel, metrics=names)] if names else []
    return [replace(panel, title=f"{panel.title}: {name}", metrics={key: name}) for key, name in names.items()]


def _draw_curves(axes: Any, panel: Panel, runs: list[Run]) -> None:
    if panel.kind == "layers" and len(runs) == 1:
        _draw_layers(axes, *runs[0].series[next(iter(panel.metrics))])
    else:
        _draw_lines(axes, panel, runs)
    axes.set_title(panel.title + ", layers' mean" * (panel.kind == "layers" and len(runs) > 1))
    axes.set_xlabel("step", color="0.4", labelpad=1)
    axes.grid(True)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 2.5, 5, 10], min_n_ticks=1))
    _scale(axes, panel)


def _draw_lines(axes: Any, panel: Panel, runs: list[Run]) -> None:
    legend = {}
    for line, (key, label) in enumerate(panel.metrics.items()):
        for number, run in enumerate(runs):
            if key not in run.series or _repeats_first_line(run, panel, key):
                continue
            steps, values = _thinned(*run.series[key])
            sparse = len(steps) == 1 or ("eval_loss" in key and len(steps) <= 30)
            style: Any = {"marker": "o" if sparse else "", "markersize": 3.5}
            style |= {"color": f"C{line}"} if len(runs) == 1 else {"color": "0.3", "linestyle": _DASHES[line]}
            if panel.kind == "dots":  # names, which have no mean and no line between them
                steps, values = (column[:: math.ceil(len(column) / _MOST_POINTS)] for column in run.series[key])
                style |= {"marker": ".", "linestyle": ""}
            legend[label] = Line2D([], [], **style)
            axes.plot(
                steps, values.mean(1), **(style if len(runs) == 1 else style | {"color": _colour(number, len(runs))})
            )
    if len(legend) > 1 or (panel.kind == "sources" and len(runs) == 1):
        axes.legend(
            legend.values(), legend, ncols=min(math.ceil(len(legend) / 2), 3), columnspacing=0.8, handlelength=1.5
        )


def _repeats_first_line(run: Run, panel: Panel, key: str) -> bool:
    """Whether a line would only hide the panel's first, as tokens/s per rank does with one rank."""
    first = next(iter(panel.metrics))
    if panel.kind == "sources":
        return False
    return key != first and first in run.series and np.array_equal(run.series[key][1], run.series[first][1])


def _draw_layers(axes: Any, steps: np.ndarray, values: np.ndarray) -> None:
    steps, values = _thinned(steps, values)
    layers = values.shape[1]
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.9, layers))
    for layer, colour in enumerate(colours):
        axes.plot(steps, values[:, layer], color=colour, linewidth=1, marker="o" if len(steps) == 1 else "")
    if layers > 1:
        key = ScalarMappable(BoundaryNorm(np.arange(layers + 1) - 0.5, layers), ListedColormap(colours))
        bar = axes.figure.colorbar(key, ax=axes, pad=0.01, aspect=30, ticks=MaxNLocator(6, integer=True))
        bar.minorticks_off()
        bar.outline.set_visible(False)
        bar.set_label("layer", color="0.4", labelpad=1)


def _scale(axes: Any, panel: Panel) -> None:
    lines = [np.asarray(line.get_ydata(), float) for line in axes.lines]
    values = np.concatenate(lines)
    values = values[np.isfinite(values)]
    top = values.max(initial=0)
    if any(key.endswith("_ms") for key in panel.metrics):
        # The first steps compile, as do those after a resume, and would flatten the rest.
        top = max(np.percentile(np.nan_to_num(line[min(2, len(line) - 1) :]), 98) for line in lines)
        top *= 1.3 if len(panel.metrics) > 1 else 1  # room for the legend
    if panel.from_zero:
        top = top or (0.01 if panel.share else 1)
        axes.set_ylim(-0.02 * top, 1.08 * top)
    whole = not panel.share and np.array_equal(values, values.round())
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=whole, steps=[1, 2, 5, 10]))
    if panel.share:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    elif top >= 10_000:
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def _draw_heat_map(axes: Any, panel: Panel, run: Run, named: bool) -> None:
    assert run.loads is not None
    step, loads = run.loads
    limit = heat_map.OCTAVES
    grid = heat_map.octaves_from_mean(loads)
    image = axes.imshow(grid, cmap=heat_map.COLOURS, vmin=-limit, vmax=limit, aspect="auto", interpolation="nearest")
    bar = axes.figure.colorbar(image, ax=axes, pad=0.01, aspect=30)
    bar.set_ticks(range(-limit, limit + 1), labels=[f"{2.0**octave:g}×" for octave in range(-limit, limit + 1)])
    bar.outline.set_visible(False)
    axes.set_title(f"{panel.title}, step {step}" + f"\n{run.name}" * named)
    axes.set_xlabel("expert", color="0.4", labelpad=1)
    axes.set_ylabel("layer", color="0.4", labelpad=1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1, steps=[1, 2, 4, 8, 10]))


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if len(steps) <= _MOST_POINTS:
        return steps, values
    starts = np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(int)
    sizes = np.diff(starts, append=len(steps))
    return np.add.reduceat(steps, starts) / sizes, np.add.reduceat(values, starts) / sizes[:, None]
