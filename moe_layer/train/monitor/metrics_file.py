"""`metrics.jsonl` and `samples.jsonl`: lines of strict JSON, in the order of the steps across restarts."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moe_layer.metrics.record import Record

FILE_NAME = "metrics.jsonl"
SAMPLES_FILE_NAME = "samples.jsonl"
FORMAT_VERSION = 1
BEFORE_TRAINING = "initial_"  # step 0 has no line, so its metrics stand in that of step 1, with this prefix


class Sample(NamedTuple):
    prompt: str
    completion: str


class MetricsFile:
    def __init__(self, path: Path, start_step: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(path, "ab+")  # noqa: SIM115
        # A job that starts from step 0 evaluates that step again too.
        self._set_aside_steps_after(start_step or -1, path.with_suffix(".superseded.jsonl"))

    def write(self, record: Record) -> None:
        line = json.dumps({**_finite(record), "format_version": FORMAT_VERSION}, allow_nan=False)
        self._file.write(f"{line}\n".encode())
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _set_aside_steps_after(self, step: int, destination: Path) -> None:
        """Those steps will run again. Their lines move to another file, as they may show why the job died."""
        self._file.seek(0)
        kept = read = 0
        for line in self._file:
            read += len(line)
            if line.endswith(b"\n") and (record := _parse(line)):
                if record["step"] > step:
                    break
                kept = read
        if kept < read:
            self._file.seek(kept)
            with open(destination, "ab") as superseded:
                shutil.copyfileobj(self._file, superseded)
                self._file.seek(-1, os.SEEK_END)
                superseded.write(b"" if self._file.read() == b"\n" else b"\n")
            self._file.truncate(kept)


def read_metrics(path: Path) -> Iterator[Record]:
    """A last line that is still being written is left out."""
    with open(path, "rb") as file:
        for number, line in enumerate(file, 1):
            if record := _parse(line):
                if record.get("format_version", 1) > FORMAT_VERSION:
                    raise ValueError(f"{path} was written by a newer moe_layer; upgrade to read it")
                yield record
            elif line.strip() and line.endswith(b"\n"):
                raise ValueError(f"{path}, line {number}: expected a JSON object with a 'step', got {line[:60]!r}")


def with_step_0(record: Record) -> list[Record]:
    """Returns the record, after one for step 0 if it holds that step's metrics."""
    initial = {
        key.removeprefix(BEFORE_TRAINING): value for key, value in record.items() if key.startswith(BEFORE_TRAINING)
    }
    own = {key: value for key, value in record.items() if not key.startswith(BEFORE_TRAINING)}
    return [{"step": 0, **initial}, own] if initial else [own]


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def _finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
