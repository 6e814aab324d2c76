"""A checkpoint's files, and the tensors in them exactly as they are stored."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

# safetensors' names for the dtypes of plain weights, and torch's.
DTYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu},
    **{"I64": torch.int64, "I32": torch.int32, "I16": torch.int16, "I8": torch.int8},
    **{"U8": torch.uint8, "BOOL": torch.bool},
}
FLOAT_NAMES = {"BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64"}


_LENGTH_BYTES = 8  # a safetensors file starts with the length of its JSON header


class Header(NamedTuple):
    dtype: str  # as safetensors names it
    shape: tuple[int, ...]
    offset: int  # of the tensor's first byte in its file


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}") from error


class TensorFiles:
    """A checkpoint's safetensors. Each file's header is read once, however many of its tensors are."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name = folder, name
        self._headers: dict[str, dict[str, Header]] = {}
        # A single file wins over an index, as in transformers.
        if (folder / SAFE_WEIGHTS_NAME).is_file():
            self.file_of = dict.fromkeys(self._headers_in(SAFE_WEIGHTS_NAME), SAFE_WEIGHTS_NAME)
        elif (path := folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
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
        """Reads the part of a tensor that `index` names. Several threads may do so at once."""
        name, shape, offset = self.header(key)
        if (dtype := DTYPES.get(name)) is None:
            raise ValueError(f"{key} of {self.name} has the dtype {name}, which cannot be read")
        path, axes = self.folder / self.file_of[key], [range(size) for size in shape]
        axes[: len(index)] = [axis[part] for axis, part in zip(axes, index, strict=False)]
        sizes, strides = [len(axis) for axis in axes], [math.prod(shape[place + 1 :]) for place in range(len(shape))]
        if (count := math.prod(sizes)) == 0:
            return torch.empty(sizes, dtype=dtype)
        first, last = (sum(axis[end] * step for axis, step in zip(axes, strides, strict=True)) for end in (0, -1))
        start, length = offset + first * dtype.itemsize, (last - first + 1) * dtype.itemsize
        # A scattered part is mapped, so that only its own pages are read. They leave memory with the tensor.
        is_read = last - first + 1 == count or start % dtype.itemsize
        stored = (
            np.fromfile(path, np.uint8, length, offset=start)
            if is_read
            else np.memmap(path, np.uint8, "c", start, length)
        )
        return torch.from_numpy(stored).view(dtype).as_strided(sizes, strides)

    def _headers_in(self, file_name: str) -> dict[str, Header]:
        if file_name not in self._headers:
            self._headers[file_name] = _read_headers(self.folder / file_name)
        return self._headers[file_name]


def _read_headers(path: Path) -> dict[str, Header]:
    """safetensors checks the file. It tells no offsets, and would parse the header again for every tensor."""
    if not path.is_file():
        raise ValueError(f"{path.parent} is damaged: its {path.name} is missing")
    try:
        with safe_open(path, "pt"), open(path, "rb") as file:
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            entries = json.loads(file.read(length))
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    entries.pop("__metadata__", None)
    start = _LENGTH_BYTES + length
    return {key: Header(e["dtype"], tuple(e["shape"]), start + e["data_offsets"][0]) for key, e in entries.items()}
