"""Tuning files: one JSON file per kind of GPU, in a folder that every run and rank reads."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from moe_layer.core.backends import triton_release
from moe_layer.core.files import written_atomically
from moe_layer.kernels.gemm.families import FAMILIES
from moe_layer.kernels.gemm.plan import Shape, Tile
from moe_layer.kernels.gemm.tuning_space import is_legal
from moe_layer.kernels.runtime.launch import Gpu

FORMAT_VERSION = 1
Winners = dict[tuple[str, Shape], Tile]
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def path_for(gpu: Gpu) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("MOE_LAYER_TUNING_DIR") or cache / "moe_layer")
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', gpu.name.lower())}.json"


def load(gpu: Gpu) -> Winners:
    """The GPU's tuned tiles. A file that cannot be trusted is ignored, with a warning."""
    path = path_for(gpu)
    try:
        return _parse(path, gpu)
    except FileNotFoundError:
        return {}
    except _UNREADABLE as error:
        warnings.warn(f"moe_layer ignores {path}: {error!r}. Run `moe-layer tune` again", stacklevel=2)
        return {}


def save(gpu: Gpu, winners: Winners) -> Path:
    """Adds `winners` to the GPU's file, atomically. A file that cannot be read is kept beside it."""
    path = path_for(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        winners = _parse(path, gpu) | winners
    except FileNotFoundError:
        pass
    except _UNREADABLE:
        path.replace(path.with_suffix(".json.old"))
    entries = [
        {"backend": backend, "shape": shape._asdict() | {"dtype": str(shape.dtype)[6:]}, "tile": tile._asdict()}
        for (backend, shape), tile in winners.items()
    ]
    document = {"format_version": FORMAT_VERSION, "card": gpu.name, "triton": triton_release(), "tiles": entries}
    with written_atomically(path) as draft:
        draft.write_text(json.dumps(document, indent=1) + "\n")
    return path


_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


def _parse(path: Path, gpu: Gpu) -> Winners:
    document = json.loads(path.read_bytes())
    for field, expected in (("format_version", FORMAT_VERSION), ("card", gpu.name), ("triton", triton_release())):
        if document[field] != expected:
            raise ValueError(f"it is for {field} {document[field]}, and this is {expected}")
    winners = {}
    for entry in document["tiles"]:
        backend = entry["backend"]
        shape = _typed(Shape, entry["shape"] | {"dtype": _DTYPES[entry["shape"]["dtype"]]})
        tile = _typed(Tile, entry["tile"])
        if backend not in FAMILIES or not is_legal(backend, tile, shape, gpu):
            raise ValueError(f"the {backend} kernels cannot use {tile}")
        winners[backend, shape] = tile
    return winners


def _typed(kind: Any, fields: dict[str, Any]) -> Any:
    value = kind(**fields)
    for name, expected in kind.__annotations__.items():
        if type(fields[name]) is not expected:
            raise TypeError(f"{name} is {fields[name]!r}")
    return value
