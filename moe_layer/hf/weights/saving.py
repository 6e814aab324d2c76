"""A sharded or adapted model as plain weights: in files that transformers loads, or one tensor at a time."""

import os
import warnings
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from moe_layer.core.checks import require
from moe_layer.hf.internals import loaded_revision
from moe_layer.hf.weights.gathering import Gatherer
from moe_layer.hf.weights.merging import merged
from moe_layer.hf.weights.skeleton import shares
from moe_layer.hf.weights.widening import widened
from moe_layer.hf.weights.writer import Export
from moe_layer.parallel.ranks import failing_together, host_group, rank


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    drop: Collection[str] = (),
) -> None:
    """Writes safetensors, configs and tokenizer in the family's published layout. Call it on every rank.

    Rank 0 writes, receiving the others' shards a few megabytes at a time, so the ranks need no common disk. The
    adapters of `add_lora` are merged into what is written, quantised experts are widened, and the model stays as it
    is. What its base holds and it never loaded, such as a vision tower, is copied from there.

    Args:
        model: a transformers model, or a wrapper around one, such as DeepSpeed's engine.
        tokenizer: by default the one stored beside the weights that the model came from, if there is one.
        dtype: of the saved parameters; by default their own.
        drop: options to leave out if the family cannot hold them: "selection_bias", "capacity_factor".
    """
    TrainedModel(model, drop, dtype, max_shard_size).save(Path(folder), tokenizer)


def iter_weights(model: nn.Module, *, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yields each weight whole, under its published name, with the adapters merged, as an inference engine loads them.

    Every rank must go through all of them, and every rank gets all, on the model's device. Only one is whole at a time.
    """
    trained = TrainedModel(model, (), dtype, to_all=True)
    for entry, chunks in trained.export.chunks_of(trained.export.trained, trained.fetch):
        yield entry.key, torch.cat([chunk.reshape(-1) for chunk in chunks]).view(entry.like.shape)


class TrainedModel:
    """A live model as the plain one that it stands for. Building one raises if that cannot be saved."""

    def __init__(
        self,
        model: nn.Module,
        drop: Collection[str],
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
        to_all: bool = False,
    ) -> None:
        modules = model.modules() if isinstance(model, nn.Module) else ()
        inner = [module for module in modules if isinstance(module, PreTrainedModel)]
        require(bool(inner), "model", "a transformers model", type(model))
        self.source = inner[0]
        held = shares(self.source)
        require(not any(share.local.is_meta for share in held.values()), "model", "one with weights", "the meta device")
        whole = {key: torch.empty(share.shape, dtype=share.local.dtype, device="meta") for key, share in held.items()}
        whole, self.fetch = merged(self.source, *widened(self.source, whole, Gatherer(held, to_all)))
        with failing_together(group=host_group()):
            self.export = Export(self.source, whole, dtype=dtype, max_shard_size=max_shard_size, drop=drop)

    def save(self, folder: Path, tokenizer: Any) -> None:
        values = self.export.values(self.fetch)
        with failing_together(group=host_group()):
            try:
                if rank() == 0:
                    self.export.write(folder, values, _tokenizer_of(self.source) if tokenizer is None else tokenizer)
            finally:
                deque(values, maxlen=0)  # the other ranks send; after an error, rank 0 still has to receive


def stored_tokenizer(name_or_folder: str | os.PathLike[str], revision: str | None = None) -> Any:
    """None if there is none. Asked outright, transformers may make up an empty tokenizer from the config."""
    for file_name in ("tokenizer_config.json", "tokenizer.json"):
        try:
            if cached_file(name_or_folder, file_name, revision=revision) is None:
                continue
        except OSError:
            continue
        return AutoTokenizer.from_pretrained(name_or_folder, revision=revision, trust_remote_code=False)
    return None


def _tokenizer_of(model: PreTrainedModel) -> Any:
    source = model.config.name_or_path
    if not source:
        return None
    try:
        tokenizer = stored_tokenizer(source, loaded_revision(model.config))
    except (OSError, ValueError, ImportError) as error:  # no reason to lose the weights
        warnings.warn(f"saving no tokenizer: that of {source} does not load ({error})", stacklevel=3)
        return None
    if tokenizer is None and not Path(source).is_dir():
        warnings.warn(f"saving no tokenizer: none was found at {source}. Pass tokenizer=", stacklevel=3)
    return tokenizer
