"""`from_pretrained`: published weights straight into a sharded model."""

import contextlib
import json
import os
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

from moe_layer.core.checks import FLOATS, require_one_of
from moe_layer.hf.internals import may_go_unused
from moe_layer.hf.modeling.swapping import swap
from moe_layer.hf.weights.pieces import Box, Piece, distinct_keys, locate
from moe_layer.hf.weights.skeleton import allocate, shares, skeleton, split_options
from moe_layer.lora import add_lora
from moe_layer.lora.peft_layers import plain_key
from moe_layer.parallel.ranks import failing_together


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    ep_size: int | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
    config: PreTrainedConfig | None = None,
    model_class: type | None = None,
    attn_implementation: str | None = None,
    lora: Mapping[str, Any] | None = None,
    **options: Any,
) -> PreTrainedModel:
    """Loads an MoE from safetensors, swapped and in evaluation mode. Each rank reads only what it will hold.

    Args:
        ep_size: shards the model with `parallelize`; then call it on every rank. None: whole, on the CPU.
        dtype: by default the checkpoint's.
        config: by default the checkpoint's.
        model_class: such as `AutoModelForCausalLM`; by default the class that the config names.
        lora: keywords of `add_lora`, which then runs before the model is sharded.
        options: `MoEConfig` fields, as for `swap`, and keywords of `parallelize`.
    """
    require_one_of("dtype", dtype, (None, *FLOATS))
    overrides, sharding = split_options(options, ep_size)
    with failing_together(ep_size is not None):
        if config is None:
            config = AutoConfig.from_pretrained(name_or_folder, revision=revision, trust_remote_code=False)
        if getattr(config, "quantization_config", None) is not None:
            raise ValueError(
                f"{name_or_folder} is quantised, and our layer trains plain floating-point weights. Load it "
                "with transformers (dequantize=True in its quantization_config), and save that or call hf.swap on it"
            )
        files = WeightFiles(name_or_folder, revision)
        model = skeleton(model_class, config, dtype=dtype or config.dtype, attn_implementation=attn_implementation)
        model.name_or_path = model.config.name_or_path = str(name_or_folder)
        pieces = checked_pieces(swap(model, **overrides), files)
        if model.can_generate() and files.find(GENERATION_CONFIG_NAME):
            model.generation_config = GenerationConfig.from_pretrained(name_or_folder, revision=revision)
        if lora is not None:
            add_lora(model, **lora)

    allocate(model, ep_size, sharding, torch.device("cpu"))
    with failing_together(ep_size is not None):
        held = {plain_key(key): share for key, share in shares(model).items()}
        for piece in pieces:
            share = held[piece.key]
            for chunk in (piece.box & share.box).chunks():
                files.read(piece, chunk, into=share.local[chunk.within(share.box)])
    return model.eval()


class WeightFiles:
    """A checkpoint's safetensors. From the hub, a file is fetched when it is first read."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self.revision = name, revision
        self.paths: dict[str, str] = {}
        # A single file wins over an index, as in transformers.
        if path := self.find(SAFE_WEIGHTS_NAME):
            with self._open(path) as file:
                self.file_of = dict.fromkeys(file.keys(), SAFE_WEIGHTS_NAME)
        elif path := self.find(SAFE_WEIGHTS_INDEX_NAME):
            try:
                self.file_of = dict(json.loads(Path(path).read_text(encoding="utf-8"))["weight_map"])
            except (ValueError, KeyError, TypeError) as error:
                raise ValueError(f"{path} is damaged: {error!r}") from error
        else:
            raise ValueError(f"found neither {SAFE_WEIGHTS_NAME} nor {SAFE_WEIGHTS_INDEX_NAME} at {name}")

    def find(self, file_name: str) -> str | None:
        try:
            return cached_file(self.name, file_name, revision=self.revision)
        except OSError:
            return None

    def read(self, piece: Piece, box: Box, *, into: Tensor) -> None:
        """Opens the file afresh, because mapped pages count as the process's memory until it is closed."""
        file_name = self.file_of[piece.stored_key]
        if file_name not in self.paths:
            self.paths[file_name] = cached_file(self.name, file_name, revision=self.revision)
        with self._open(self.paths[file_name]) as file:
            stored = file.get_slice(piece.stored_key)
            if tuple(stored.get_shape()) != piece.stored_shape:
                raise ValueError(
                    f"{piece.stored_key} must have shape {list(piece.stored_shape)} by the config, and has "
                    f"{stored.get_shape()} in {file_name}"
                )
            values = stored[box.within(piece.box)[piece.one_expert :] or ...]
            if into.is_floating_point() and values.dtype not in FLOATS:
                raise ValueError(
                    f"{piece.stored_key} is quantised ({values.dtype}) in {file_name}: dequantise it first"
                )
            into.copy_(values)

    @staticmethod
    @contextlib.contextmanager
    def _open(path: str) -> Iterator[Any]:
        try:
            with safe_open(path, "pt") as file:
                yield file
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged: {error}") from error


def checked_pieces(model: PreTrainedModel, files: WeightFiles) -> list[Piece]:
    """Pieces that fill every tensor exactly once. Nothing is left at random."""
    located = locate(model, files.file_of)
    by_key = defaultdict(list)
    for piece in located:
        by_key[piece.key].append(piece)
    state, pieces = model.state_dict(), []
    for keys in distinct_keys(model):
        found = next((by_key[key] for key in keys if key in by_key), [])
        if not found and keys[0].endswith((".selection_bias", ".global_load")):
            continue  # added by an override, and zero unless an earlier run saved it
        size = state[keys[0]].numel()
        if (filled := sum(piece.box.volume for piece in found)) != size:
            raise ValueError(f"{files.name} holds {filled} values for {keys[0]}, and {type(model).__name__} has {size}")
        pieces += found

    placed = {piece.stored_key for piece in located}
    if unused := [key for key in files.file_of if key not in placed and not may_go_unused(model, key)]:
        warnings.warn(f"{type(model).__name__} has no use for {len(unused)} tensors, such as {unused[0]}", stacklevel=3)
    return pieces
