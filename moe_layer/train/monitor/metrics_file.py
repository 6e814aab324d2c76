"""`metrics.jsonl`: one line of strict JSON for each step, in order, however often the job was restarted."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moe_layer.metrics.record import Record

FILE_NAME = "metrics.jsonl"
SUPERSEDED = "metrics.superseded.jsonl"
FORMAT_VERSION = 1


class MetricsFile:
    def __init__(self, run_dir: Path, start_step: int) -> None:
        run_dir.mkdir(parents=True, exist_ok=True)
        self._file = open(run_dir / FILE_NAME, "ab+")  # noqa: SIM115
        self._set_aside_steps_after(start_step, run_dir / SUPERSEDED)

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
