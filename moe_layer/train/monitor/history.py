"""A run's metrics as arrays, for drawing."""

import itertools
import math
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moe_layer.metrics.record import EXPERT_LOAD
from moe_layer.train.monitor.metrics_file import read_metrics, with_step_0
from moe_layer.train.monitor.panels import SECTIONS

_DRAWN = {key for panels in SECTIONS.values() for panel in panels for key in panel.metrics} - {EXPERT_LOAD}


@dataclass
class Run:
    name: str
    series: dict[str, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)  # steps, and [steps, 1 or layers]
    loads: tuple[int, list[list[int]]] | None = None  # the last heat map, and its step


def read_run(file: Path, name: str) -> Run:
    if not file.is_file():
        raise ValueError(f"{file} does not exist; RUN is the folder that a job had as its run.dir")
    result = Run(name)
    columns: dict[str, tuple[Any, Any]] = {}  # packed, because a long run has millions of values
    try:
        for record in itertools.chain.from_iterable(map(with_step_0, read_metrics(file))):
            for key in (key for key in record if key in _DRAWN or key.partition("/")[0] in _DRAWN):
                steps, values = columns.setdefault(key, (array("q"), array("d")))
                row = record[key] if isinstance(record[key], list) else [record[key]]
                steps.append(record["step"])
                values.extend(math.nan if value is None else value for value in row)
            if EXPERT_LOAD in record:
                result.loads = record["step"], record[EXPERT_LOAD]
    except TypeError as error:
        raise ValueError(f"{file} holds a metric that is not a number: {error}") from None
    if not columns:
        raise ValueError(f"{file} holds no steps yet")
    for key, (steps, values) in columns.items():
        result.series[key] = np.array(steps), np.array(values).reshape(len(steps), -1)
    return result
