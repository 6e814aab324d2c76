"""`save_pretrained`: a sharded model into files that plain transformers loads."""

import os
import warnings
from collections import deque
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import cached_file

from moe_layer.core.checks import require
from moe_layer.hf.internals import loaded_revision
from moe_layer.hf.weights.merging import merged
from moe_layer.hf.weights.pieces import Box
from moe_layer.hf.weights.skeleton import Share, shares
from moe_layer.hf.weights.widening import widened
from moe_layer.hf.weights.writer import Export
from moe_layer.parallel.ranks import failing_together, from_every_rank, rank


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
    adapters of `add_lora` are merged into what is written, quantised experts are widened, and the model stays as it is.

    Args:
        model: a transformers model, or a wrapper around one, such as DeepSpeed's engine.
        tokenizer: by default the one stored beside the weights that the model came from, if there is one.
        dtype: of the saved parameters; by default their own.
        drop: options to leave out if the family cannot hold them: "selection_bias", "capacity_factor".
    """
    inner = (m for m in model.modules() if isinstance(m, PreTrainedModel)) if isinstance(model, nn.Module) else iter(())
    source: Any = next(inner, None)
    require(source is not None, "model", "a transformers model", type(model))
    held = shares(source)
    require(not any(share.local.is_meta for share in held.values()), "model", "one with weights", "the meta device")
    whole = {key: torch.empty(share.shape, dtype=share.local.dtype, device="meta") for key, share in held.items()}
    whole, fetch = merged(source, *widened(source, whole, _Gatherer(held)))
    export = Export(source, whole, dtype=dtype, max_shard_size=max_shard_size, drop=drop)

    values = export.values(fetch)
    with failing_together():
        try:
            if rank() == 0:
                export.write(Path(folder), values, _tokenizer_of(source) if tokenizer is None else tokenizer)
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


class _Gatherer:
    """A `Fetch` that all ranks call in step. Rank 0 gets the values, and the others an empty tensor."""

    def __init__(self, held: dict[str, Share]) -> None:
        self.held = held
        self.holders: dict[str, dict[Box, int]] = {key: {} for key in held}
        for peer, boxes in enumerate(from_every_rank({key: share.box for key, share in held.items()})):
            for key, box in boxes.items():
                self.holders[key].setdefault(box, peer)  # of replicas, the first
        self.by_host = dist.is_initialized() and "cpu:gloo" in dist.get_backend_config()  # gloo sends no GPU tensor

    def __call__(self, key: str, box: Box) -> Tensor:
        share = self.held[key]
        wire = "cpu" if self.by_host else share.local.device
        values = torch.empty(box.shape if rank() == 0 else 0, dtype=share.local.dtype, device="cpu")
        for held, peer in self.holders[key].items():
            part = box & held
            if part.volume == 0 or rank() not in (0, peer):
                continue
            if rank() != 0:
                dist.send(share.local[part.within(held)].to(wire).contiguous(), 0)
            elif peer == 0:
                values[part.within(box)] = share.local[part.within(held)]
            else:
                received = torch.empty(part.shape, dtype=values.dtype, device=wire)
                dist.recv(received, peer)
                values[part.within(box)] = received
        return values
