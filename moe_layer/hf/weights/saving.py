"""A live model as plain weights, whether it is sharded, adapted or quantised: in files, or one tensor at a time."""

import functools
import os
import warnings
from collections import deque
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_layer.core.boxes import Box, Fetch
from moe_layer.core.checks import require
from moe_layer.hf.weights.adapter_base import PublishedBase
from moe_layer.hf.weights.export.gathering import Gatherer
from moe_layer.hf.weights.export.merging import merged
from moe_layer.hf.weights.export.widening import widened
from moe_layer.hf.weights.origin import MissingBaseError, remember_origin
from moe_layer.hf.weights.skeleton import Share, shares
from moe_layer.hf.weights.stored.hub import Origin, snapshot_of
from moe_layer.hf.weights.writer import Export
from moe_layer.lora.base import base_of
from moe_layer.lora.peft_layers import plain_key
from moe_layer.lora.updates import find_updates
from moe_layer.nn.packed import float_dtype
from moe_layer.parallel.guards import refuse_partitioned
from moe_layer.parallel.ranks import failing_together, from_every_rank, host_group, rank
from moe_layer.parallel.unrounded import unrounded_keys

base_of.register(PreTrainedModel, PublishedBase)  # so that `save_adapter` compares such a model with its base


def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    dtype: torch.dtype | None = None,
    max_shard_size: int | str = "5GB",
    drop: Collection[str] = (),
    base: str | os.PathLike[str] | None = None,
) -> None:
    """Writes the model as its base's folder, changed only by training. Call it on every rank.

    Rank 0 writes, receiving the others' shards a few megabytes at a time, so the ranks need no common disk. The
    adapters of `add_lora` are merged into what is written, quantised experts are widened, and the model stays as it
    is. What its base holds and it never loaded, such as a vision tower, is copied from there.

    Args:
        model: a transformers model, or a wrapper around one, such as DeepSpeed's engine.
        tokenizer: by default the one stored beside the weights that the model came from, if there is one.
        dtype: of the saved weights. By default nothing is rounded, so a weight with an adapter is saved in fp32.
        drop: options to leave out if the family cannot hold them: "selection_bias", "capacity_factor". And
            "base" goes without a base that can no longer be read.
        base: the folder or hub name of the weights that the model came from, if they have moved.
    """
    if base is not None:
        remember_origin(_transformers_model_in(model), snapshot_of(Origin.at(base), together=True).origin)
    TrainedModel(model, drop, dtype, max_shard_size).save(Path(folder), tokenizer)


def iter_weights(model: nn.Module, *, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yields each weight whole, under its published name, with the adapters merged, as an inference engine loads them.

    Every rank must go through all of them, and every rank gets all, on the model's device. Only one is whole at a time.
    """
    trained = TrainedModel(model, (), dtype or float_dtype(model), to_all=True)
    for entry in trained.export.trained:
        yield entry.key, torch.cat([chunk.reshape(-1) for chunk in entry.values(trained.fetch)]).view(entry.like.shape)


class TrainedModel:
    """A live model as the plain one that it stands for. Building one raises if that cannot be saved.

    Args:
        to_all: `fetch` gives every rank the values, and not only rank 0.
        together: every rank builds and saves it. Otherwise this process holds the whole model, and acts alone.
        or_native: as for `Export`.
        state: whole tensors to save in the place of the model's own, as another library has gathered them.
    """

    def __init__(
        self,
        model: nn.Module,
        drop: Collection[str],
        dtype: torch.dtype | None = None,
        max_shard_size: int | str = "5GB",
        *,
        to_all: bool = False,
        together: bool = True,
        or_native: bool = False,
        state: dict[str, Tensor] | None = None,
    ) -> None:
        self.source, self._together = _transformers_model_in(model), together
        if state is None:
            refuse_partitioned(self.source)
        held = shares(self.source, state)
        require(not any(share.local.is_meta for share in held.values()), "model", "one with weights", "the meta device")
        whole = {key: torch.empty(share.shape, dtype=share.local.dtype, device="meta") for key, share in held.items()}
        fetch: Fetch = Gatherer(held, to_all) if together else functools.partial(_own_values, held)
        whole, self.fetch = merged(self.source, *widened(self.source, whole, fetch))
        in_bf16 = self._exact_in_bf16(held)
        plan = functools.partial(
            Export,
            self.source,
            whole,
            dtype=dtype,
            max_shard_size=max_shard_size,
            drop=drop,
            fits=lambda key, dtype: key in in_bf16 and dtype == torch.bfloat16,
            or_native=or_native,
        )
        with self._failing_together():
            self.export = plan()
        # A node may have lost its copy of the base, and all ranks must send the tensors of one layout.
        own = self.export.missing_base
        missing = next(filter(None, from_every_rank(own, host_group())), None) if together else own
        if missing and not own:
            self.export = plan(missing_base=missing)
        self.missing_base = None if "base" in drop else missing

    def warn_unless_published(self, remedy: str) -> None:
        if self.export.obstacle is not None:
            warnings.warn(
                "this model is saved in moe_layer's own layout, which hf.from_pretrained loads and plain transformers "
                f"does not, because {self.export.obstacle}{remedy if 'drop=' in self.export.obstacle else ''}",
                stacklevel=3,
            )

    def save(self, folder: Path, tokenizer: Any) -> None:
        """Raises for a missing base only after writing, since the process may hold the one copy of what was trained."""
        writes = not self._together or rank() == 0
        values = self.export.values(self.fetch, writes=writes)
        with self._failing_together():
            try:
                if writes:
                    self.export.write(folder, values, tokenizer, alone=self._together or not dist.is_initialized())
            finally:
                if self._together:
                    deque(values, maxlen=0)  # the other ranks send; after an error, rank 0 still has to receive
        if self.missing_base:
            raise MissingBaseError(
                f"{folder} has all that was trained, and lacks the other files and tensors of the model, because "
                f"{self.missing_base}. To complete it, load it and call hf.save_pretrained with base=NEW_PLACE; to "
                "accept such a folder, pass drop=['base']"
            )

    def _failing_together(self) -> Any:
        return failing_together(self._together, host_group() if self._together else None)

    def _exact_in_bf16(self, held: dict[str, Share]) -> set[str]:
        """The tensors that are kept in fp32 and whose values bf16 would hold, as when they have never trained."""
        wide = unrounded_keys(self.source)
        if float_dtype(self.source).itemsize == 2:
            wide |= {key for key, share in held.items() if share.local.dtype == torch.float32 and ".lora" not in key}
        parts = {plain_key(key): held[key].local for key in wide & held.keys()}
        exact = {key for key, local in parts.items() if torch.equal(local.bfloat16().to(local.dtype), local)}
        exact -= find_updates(self.source).keys()
        return set.intersection(*from_every_rank(exact, host_group())) if self._together else exact


def _transformers_model_in(model: nn.Module) -> PreTrainedModel:
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = [module for module in modules if isinstance(module, PreTrainedModel)]
    require(bool(inner), "model", "a transformers model", type(model))
    return inner[0]


def _own_values(held: dict[str, Share], key: str, box: Box) -> Tensor:
    return held[key].local[box.slices].cpu()
