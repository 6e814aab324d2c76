"""Writes safetensors files a few megabytes at a time. Their library would need a file's tensors all at once."""

import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from transformers.utils import (
    ADAPTER_CONFIG_NAME,
    ADAPTER_SAFE_WEIGHTS_NAME,
    SAFE_WEIGHTS_INDEX_NAME,
    SAFE_WEIGHTS_NAME,
)
from transformers.utils.hub import convert_file_size_to_int

from moe_layer.core.boxes import Fetch
from moe_layer.core.checks import require
from moe_layer.core.files import PARTIAL
from moe_layer.hf.weights.stored.tensor_files import DTYPES

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?|hf_quant_config\.json")


class Entry(NamedTuple):
    """A tensor that will be stored."""

    key: str
    like: Tensor  # on the meta device
    chunks: Callable[[Fetch], Iterator[Tensor]]  # its values, in order
    is_carried: bool = False  # it comes from the base's files, and not from the model

    def values(self, fetch: Fetch) -> Iterator[Tensor]:
        return (chunk.to(self.like.dtype) for chunk in self.chunks(fetch))


@contextmanager
def replacing_model(folder: Path, *, alone: bool) -> Iterator[Path]:
    """Gives an empty folder to fill. If that ends well, its files replace those of the model in `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    for abandoned in folder.glob(f"{PARTIAL}*") if alone else ():
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder) as name:
        yield (partial := Path(name))
        for old in list(folder.iterdir()):
            if _WEIGHT_FILE.fullmatch(old.name) and not (partial / old.name).exists():
                old.unlink(missing_ok=True)
            elif old.name in (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME):
                (folder / "adapter").mkdir(exist_ok=True)  # transformers would put it on top of the new weights
                old.replace(folder / "adapter" / old.name)
        for new in [path for path in partial.rglob("*") if path.is_file()]:
            target = folder / new.relative_to(partial)
            target.parent.mkdir(parents=True, exist_ok=True)
            new.replace(target)


def split_into_files(entries: list[Entry], max_shard_size: int | str) -> dict[str, list[Entry]]:
    """Gives the entries of each file. huggingface_hub's function takes all meta tensors for one, and reorders them."""
    limit = _parse_size(max_shard_size)
    shards: list[list[Entry]] = []
    room = 0
    for entry in entries:
        if entry.like.nbytes > room or not shards:
            shards.append([])
            room = limit
        shards[-1].append(entry)
        room -= entry.like.nbytes
    for shard in shards:
        shard.sort(key=lambda entry: -entry.like.itemsize)  # keeps every tensor aligned
    if len(shards) == 1:
        return {SAFE_WEIGHTS_NAME: shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_files(folder: Path, files: dict[str, list[Entry]], values: Iterator[Tensor]) -> None:
    """Writes the files and their index. `values` are the chunks of all their entries, in order."""
    for name, entries in files.items():
        _write_file(folder / name, entries, values)
    if len(files) > 1:
        index = {
            "metadata": {"total_size": sum(entry.like.nbytes for entries in files.values() for entry in entries)},
            "weight_map": {entry.key: name for name, entries in files.items() for entry in entries},
        }
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write_file(path: Path, entries: list[Entry], values: Iterator[Tensor]) -> None:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    size = 0
    for key, like, *_ in entries:
        start, size = size, size + like.nbytes
        header[key] = {"dtype": _DTYPE_NAMES[like.dtype], "shape": like.shape, "data_offsets": (start, size)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        while size > 0:
            size -= file.write(next(values).contiguous().view(-1).view(torch.uint8).numpy().data)


def _parse_size(size: int | str) -> int:
    try:
        limit = convert_file_size_to_int(size)
    except (ValueError, AttributeError):
        limit = 0
    require(limit > 0, "max_shard_size", 'a positive number of bytes, or a size such as "5GB"', size)
    return limit
