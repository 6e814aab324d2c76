"""Tuning files: one JSON file per kind of card, in a folder that every run and rank reads."""

import json
import os
import re
import warnings
from pathlib import Path
from typing import Any

import torch

from moe_layer.backends import triton_release
from moe_layer.kernels.gemm import Shape, Tile
from moe_layer.kernels.launch import Card
from moe_layer.kernels.tuning.space import is_legal

FORMAT_VERSION = 1
Winners = dict[tuple[str, Shape], Tile]
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def path_for(card: Card) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("MOE_LAYER_TUNING_DIR") or cache / "moe_layer")
    return folder / f"{re.sub(r'[^a-z0-9]+', '-', card.name.lower())}.json"


def load(card: Card) -> Winners:
    """The card's tuned tiles. A file that cannot be trusted is ignored, with a warning."""
    path = path_for(card)
    try:
        return _parse(path, card)
    except FileNotFoundError:
        return {}
    except _UNREADABLE as error:
        warnings.warn(f"moe_layer ignores {path}: {error!r}. Run `moe-layer tune` again", stacklevel=2)
        return {}


def save(card: Card, winners: Winners) -> Path:
    """Adds `winners` to the card's file, atomically. A file that cannot be read is kept beside it."""
    path = path_for(card)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        winners = _parse(path, card) | winners
    except FileNotFoundError:
        pass
    except _UNREADABLE:
        path.replace(path.with_suffix(".json.old"))
    entries = [
        {"backend": backend, "shape": shape._asdict() | {"dtype": str(shape.dtype)[6:]}, "tile": tile._asdict()}
        for (backend, shape), tile in winners.items()
    ]
    document = {"format_version": FORMAT_VERSION, "card": card.name, "triton": triton_release(), "tiles": entries}
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(document, indent=1) + "\n")
    return draft.replace(path)


_UNREADABLE = (OSError, ValueError, KeyError, TypeError)


def _parse(path: Path, card: Card) -> Winners:
    document = json.loads(path.read_bytes())
    for field, expected in (("format_version", FORMAT_VERSION), ("card", card.name), ("triton", triton_release())):
        if document[field] != expected:
            raise ValueError(f"it is for {field} {document[field]}, and this is {expected}")
    winners = {}
    for entry in document["tiles"]:
        backend = entry["backend"]
        shape = _typed(Shape, entry["shape"] | {"dtype": _DTYPES[entry["shape"]["dtype"]]})
        tile = _typed(Tile, entry["tile"])
        if backend not in ("triton", "hopper") or not is_legal(backend, tile, shape, card):
            raise ValueError(f"the {backend} kernels cannot use {tile}")
        winners[backend, shape] = tile
    return winners


def _typed(kind: Any, fields: dict[str, Any]) -> Any:
    value = kind(**fields)
    for name, expected in kind.__annotations__.items():
        if type(fields[name]) is not expected:
            raise TypeError(f"{name} is {fields[name]!r}")
    return value
