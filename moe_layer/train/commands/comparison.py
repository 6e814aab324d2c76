"""A table of how several runs ended, as after a sweep."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from moe_layer.train.monitor.history import Run
from moe_layer.train.settings.config import flatten

_SETTINGS_FILE = "config.yaml"
_LAST_STEPS = 20  # whose mean stands for a figure that differs from step to step
_NOT_A_SETTING = ("run.", "wandb.")  # these differ because the runs do


def differing_settings(folders: list[Path]) -> list[str]:
    """Returns, for each run, the settings in which the runs differ, as they are typed. Empty if one has no settings."""
    if not all((folder / _SETTINGS_FILE).is_file() for folder in folders):
        return [""] * len(folders)
    runs = [_settings(folder / _SETTINGS_FILE) for folder in folders]
    keys = sorted({key for run in runs for key in run if not key.startswith(_NOT_A_SETTING)})
    keys = [key for key in keys if any(run.get(key) != runs[0].get(key) for run in runs)]
    return [" ".join(f"{key}={run.get(key, 'null')}" for key in keys) for run in runs]


def table(runs: list[Run], settings: list[str]) -> list[str]:
    """Returns a line for each run, with the lowest held-out loss first and runs that diverged last."""
    rows = [("run", "steps", "loss", "held-out loss", "imbalance", "tokens/s", "settings" if any(settings) else "")]
    for run, typed in sorted(zip(runs, settings, strict=True), key=lambda pair: _rank(pair[0])):
        steps = max(int(steps[-1]) for steps, _ in run.series.values())
        figures = [
            _spelt(run, "loss", ".4f"),
            _spelt(run, "eval_loss", ".4f", steps=1),
            _spelt(run, "layer_imbalance", ".2f"),
            _spelt(run, "tokens_per_s", ",.0f"),
        ]
        rows.append((run.name, f"{steps:,}", *figures, typed))  # type: ignore[arg-type]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, figures, widths[1:]), typed]).rstrip()
        for name, *figures, typed in rows
    ]


def _last(run: Run, key: str, steps: int) -> float:
    return float(np.mean(run.series[key][1][-steps:])) if key in run.series else math.nan


def _spelt(run: Run, key: str, spec: str, steps: int = _LAST_STEPS) -> str:
    return format(_last(run, key, steps), spec) if key in run.series else ""


def _rank(run: Run) -> tuple[bool, float, float]:
    held_out, loss = _last(run, "eval_loss", 1), _last(run, "loss", _LAST_STEPS)
    return math.isnan(loss), math.inf if math.isnan(held_out) else held_out, loss


def _settings(file: Path) -> dict[str, Any]:
    try:
        return {
            key: value for key, value in flatten(yaml.safe_load(file.read_bytes()) or {}).items() if value is not None
        }
    except yaml.YAMLError as error:
        raise ValueError(f"{file} is not YAML: {' '.join(str(error).split())}") from None
