"""Writes a folder that plain transformers loads, a few megabytes at a time."""

import copy
import dataclasses
import json
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME
from transformers.utils.hub import convert_file_size_to_int

from moe_layer.core.checks import FLOATS, require, require_one_of
from moe_layer.hf.internals import stored_form
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.merging import breaks_a_tie
from moe_layer.hf.weights.pieces import Fetch, Piece, distinct_keys, locate
from moe_layer.hf.weights.skeleton import skeleton
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.layer import moe_layers

DROPPABLE = ("selection_bias", "capacity_factor")
# These shape training alone: a model without them gives the same outputs.
_TRAINING_ONLY = {"aux_loss_weight", "aux_loss_scope", "z_loss_weight", "bias_update_rate", "jitter"}
_TRAINING_ONLY |= {"skip_padding", "init_std", "backend", "fp8"}
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Export:
    """The files that a model will become. Building one checks that they can hold it, and writes nothing.

    Args:
        model: gives the class, the configs and the layers' options. Its tensors are not read.
        tensors: meta tensors in the whole shapes and the dtypes of the weights, by state-dict key.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        tensors: dict[str, Tensor],
        *,
        dtype: torch.dtype | None,
        max_shard_size: int | str,
        drop: Collection[str],
    ) -> None:
        require_one_of("dtype", dtype, (None, *FLOATS))
        require(not isinstance(drop, str) and set(drop) <= set(DROPPABLE), "drop", f"a list out of {DROPPABLE}", drop)
        model_class = next(c for c in type(model).__mro__ if not issubclass(c, FSDPModule))
        self.config = copy.deepcopy(model.config)
        if breaks_a_tie(model):
            self.config.tie_word_embeddings = self.config.get_text_config().tie_word_embeddings = False
        stock = skeleton(model_class, self.config)
        if any(moe_layers(model)):
            check_options(model, swap(skeleton(model_class, model.config)), drop)
        _check_tensors(stock, tensors, drop)

        parameters = dict(stock.named_parameters())
        self.dtypes = {
            key: dtype if dtype is not None and key in parameters else tensors[key].dtype
            for key, *_ in distinct_keys(stock)
        }
        stored = stored_form(stock, {key: tensors[key].to(dtype) for key, dtype in self.dtypes.items()})
        order = {key: place for place, key in enumerate(self.dtypes)}
        pieces = sorted(locate(stock, stored), key=lambda p: (order[p.key], [r.start for r in p.box.ranges]))
        for piece in pieces:
            assert piece.stored_shape == stored[piece.stored_key].shape, piece
        assert sum(piece.box.volume for piece in pieces) == sum(tensors[key].numel() for key in order)
        self.files = _split(pieces, self.dtypes, max_shard_size)

        self.config.architectures = [model_class.__name__]
        for config in (self.config, *(getattr(self.config, name) for name in self.config.sub_configs)):
            if config is not None:
                config.dtype = self.dtypes[next(iter(parameters))]
        self.generation_config = model.generation_config if model.can_generate() else None

    def values(self, fetch: Fetch) -> Iterator[Tensor]:
        """Everything that the files hold, in their order."""
        for pieces in self.files.values():
            for piece in pieces:
                for chunk in piece.box.chunks():
                    yield fetch(piece.key, chunk).to(self.dtypes[piece.key])

    def write(self, folder: Path, values: Iterator[Tensor], tokenizer: Any) -> None:
        """A model already in `folder` stays whole until every new file is written."""
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
            partial = Path(name)
            self.config.save_pretrained(partial)
            if self.generation_config is not None:
                # Its own save_pretrained refuses settings that generate merely ignores.
                self.generation_config.to_json_file(partial / GENERATION_CONFIG_NAME)
            if tokenizer is not None:
                tokenizer.save_pretrained(partial)
            for file_name, pieces in self.files.items():
                self._write_weights(partial / file_name, pieces, values)
            if len(self.files) > 1:
                self._write_index(partial / SAFE_WEIGHTS_INDEX_NAME)
            for stale in folder.iterdir():
                if _WEIGHT_FILE.fullmatch(stale.name) and not (partial / stale.name).exists():
                    stale.unlink()
            for new in [path for path in partial.rglob("*") if path.is_file()]:
                target = folder / new.relative_to(partial)
                target.parent.mkdir(exist_ok=True)
                new.replace(target)

    def _write_weights(self, path: Path, pieces: list[Piece], values: Iterator[Tensor]) -> None:
        """The safetensors format by hand, because its library needs a file's tensors all at once."""
        header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        size = 0
        for piece in pieces:
            start, size = size, size + self._bytes(piece)
            header[piece.stored_key] = {
                "dtype": _DTYPE_NAMES[self.dtypes[piece.key]],
                "shape": piece.stored_shape,
                "data_offsets": (start, size),
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        with open(path, "wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            while size > 0:
                size -= file.write(next(values).reshape(-1).view(torch.uint8).numpy().data)

    def _write_index(self, path: Path) -> None:
        index = {
            "metadata": {"total_size": sum(self._bytes(piece) for pieces in self.files.values() for piece in pieces)},
            "weight_map": {piece.stored_key: name for name, pieces in self.files.items() for piece in pieces},
        }
        path.write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    def _bytes(self, piece: Piece) -> int:
        return piece.box.volume * self.dtypes[piece.key].itemsize


def _split(pieces: list[Piece], dtypes: dict[str, torch.dtype], max_shard_size: int | str) -> dict[str, list[Piece]]:
    limit = _parse_size(max_shard_size)
    shards: list[list[Piece]] = []
    room = 0
    for piece in pieces:
        size = piece.box.volume * dtypes[piece.key].itemsize
        if size > room or not shards:
            shards.append([])
            room = limit
        shards[-1].append(piece)
        room -= size
    for shard in shards:
        shard.sort(key=lambda piece: -dtypes[piece.key].itemsize)  # keeps every tensor aligned
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def _parse_size(size: int | str) -> int:
    try:
        limit = convert_file_size_to_int(size)
    except (ValueError, AttributeError):
        limit = 0
    require(limit > 0, "max_shard_size", 'a positive number of bytes, or a size such as "5GB"', size)
    return limit


def check_options(model: PreTrainedModel, reloaded: PreTrainedModel, drop: Collection[str]) -> None:
    for (name, layer), (_, stock) in zip(moe_layers(model), moe_layers(reloaded), strict=True):
        ours, theirs = _behaviour(layer.config), _behaviour(stock.config)
        for option in ours:
            if ours[option] != theirs[option] and option not in drop:
                remedy = f". To go without it, pass drop=['{option}'] (--drop {option})" if option in DROPPABLE else ""
                raise ValueError(
                    f"{type(reloaded).__name__} cannot hold {option}={ours[option]!r}, which {name} has: plain "
                    f"transformers would run it with {option}={theirs[option]!r} and give other outputs{remedy}"
                )


def _behaviour(config: MoEConfig) -> dict[str, Any]:
    """The options that decide a layer's outputs, in one spelling."""
    options = {key: value for key, value in dataclasses.asdict(config).items() if key not in _TRAINING_ONLY}
    options["selection_bias"] = config.selection_bias or config.bias_update_rate > 0
    options["renormalize"] = config.weights_sum_to_one
    if config.top_groups in (None, config.num_groups):
        options.update(num_groups=1, top_groups=None)
    return options


def _check_tensors(stock: PreTrainedModel, tensors: dict[str, Tensor], drop: Collection[str]) -> None:
    wanted, name = stock.state_dict(), type(stock).__name__
    left_out = ("global_load", *drop)  # the last step's loads only serve training
    if extra := [key for key in tensors if key not in wanted and not key.endswith(left_out)]:
        raise ValueError(f"{name} cannot hold {extra[0]} ({len(extra)} such tensors). Merge any adapters first")
    for key, *_ in distinct_keys(stock):
        if key not in tensors or tensors[key].shape != wanted[key].shape:
            found = f"has shape {list(tensors[key].shape)}" if key in tensors else "is missing"
            raise ValueError(f"{name} needs {key} of shape {list(wanted[key].shape)} by its config, but it {found}")
