"""A checkpoint's files, and the tensors in them exactly as they are stored."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

# safetensors' names for the dtypes of plain weights, and torch's.
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
}
FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


class Header(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]


def find_file(name: str | os.PathLike[str], revision: str | None, file_name: str) -> str | None:
    try:
        return cached_file(name, file_name, revision=revision)
    except OSError:
        return None


def read_json(path: str) -> dict[str, Any]:
    try:
        return dict(json.loads(Path(path).read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


class TensorFiles:
    """A checkpoint's safetensors. From the hub, a file is fetched when it is first looked into."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._paths: dict[str, str] = {}
        self._headers: dict[str, dict[str, Header]] = {}
        # A single file wins over an index, as in transformers.
        if find_file(name, revision, SAFE_WEIGHTS_NAME):
            self.file_of = dict.fromkeys(self._headers_in(SAFE_WEIGHTS_NAME), SAFE_WEIGHTS_NAME)
        elif path := find_file(name, revision, SAFE_WEIGHTS_INDEX_NAME):
            self.file_of = read_json(path).get("weight_map")  # type: ignore[assignment]
            if not isinstance(self.file_of, dict):
                raise ValueError(f"{path} is damaged: it has no weight_map")
        else:
            raise ValueError(f"found neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME} at {name}")

    def header(self, key: str) -> Header:
        if (header := self._headers_in(self.file_of[key]).get(key)) is None:
            raise ValueError(f"{self.name} is damaged: its index puts {key} in {self.file_of[key]}, which lacks it")
        return header

    def values(self, key: str, index: tuple[slice, ...] = ()) -> Tensor:
        """Opens the file afresh, because mapped pages count as the process's memory until it is closed."""
        with self._open(self.file_of[key]) as file:
            return file.get_slice(key)[index or ...]

    def _headers_in(self, file_name: str) -> dict[str, Header]:
        if file_name not in self._headers:
            with self._open(file_name) as file:
                slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118  (not a dict)
                self._headers[file_name] = {k: Header(s.get_dtype(), tuple(s.get_shape())) for k, s in slices.items()}
        return self._headers[file_name]

    @contextlib.contextmanager
    def _open(self, file_name: str) -> Iterator[Any]:
        if file_name not in self._paths:
            self._paths[file_name] = cached_file(self.name, file_name, revision=self.revision)
        try:
            with safe_open(self._paths[file_name], "pt") as file:
                yield file
        except SafetensorError as error:
            raise ValueError(f"{self._paths[file_name]} is damaged: {error}") from error
