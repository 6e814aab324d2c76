"""A run's metrics as arrays, for drawing."""

import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from moe_layer.metrics.record import EXPERT_LOAD, Record
from moe_layer.train.monitor.metrics_file import read_metrics
from moe_layer.train.monitor.panels import INITIAL_EVAL_LOSS, SECTIONS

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
        for record in _with_step_0(read_metrics(file)):
            for key in _DRAWN & record.keys():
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


def _with_step_0(records: Iterator[Record]) -> Iterator[Record]:
    for record in records:
        if INITIAL_EVAL_LOSS in record:
            yield {"step": 0, "eval_loss": record[INITIAL_EVAL_LOSS]}
        yield record
