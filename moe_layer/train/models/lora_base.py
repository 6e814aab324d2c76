"""The base of a LoRA run: the frozen weights that its checkpoints name and do not hold."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_layer.core.boxes import Box
from moe_layer.hf.weights.files import WeightFiles
from moe_layer.hf.weights.loading import checked_pieces
from moe_layer.hf.weights.packing import Packing
from moe_layer.hf.weights.pieces import Piece, distinct_keys
from moe_layer.hf.weights.skeleton import shares
from moe_layer.lora.peft_layers import plain_key
from moe_layer.parallel.ranks import from_every_rank

OWN_BASE = "lora-base"  # in the run folder, for weights that are in no transformers folder


def recorded_base(checkpoint: Path, manifest: dict[str, Any]) -> str:
    """A hub name or an absolute path. The run's own base moves with the run."""
    if "random_seed" in manifest["lora"]:
        raise ValueError(f"{checkpoint} adapts random packed experts, which serve to time a job and are in no file")
    return manifest["lora"]["base"] or str(checkpoint.resolve().parent.parent / OWN_BASE)


def absolute(name: str) -> str:
    """So that `export`, and PEFT, find a folder from anywhere."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.isdir(path) else name


def digest_of_frozen(model: nn.Module) -> str:
    """Of every frozen value, the same in any layout and precision. Call it on every rank."""
    held, sums = shares(model), {}
    for key, parameter in model.named_parameters():
        if not parameter.requires_grad:
            local, box, _ = held[key]
            sums[plain_key(key), box] = sum(_checksum(local[chunk.within(box)], chunk) for chunk in box.chunks())
    distinct = {part: value for theirs in from_every_rank(sums) for part, value in theirs.items()}  # replicas once
    return _digest((key, value) for (key, _), value in distinct.items())


class StoredBase:
    """A `Fetch` of fp32 values from a model's safetensors, by the keys of `model`, a skeleton without adapters.

    Packed experts have the values that they compute with, also where `quantize` packed them.
    """

    def __init__(self, name: str, model: PreTrainedModel, quantize: str | None = None) -> None:
        self.files = WeightFiles(name, None)
        self.parameters = {key: parameter.detach().float() for key, parameter in model.named_parameters()}
        self.first_key = first_key = {key: keys[0] for keys in distinct_keys(model) for key in keys}
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        pieces = checked_pieces(model, self.files)
        for piece in pieces:
            self.pieces[first_key[piece.key]].append(piece)
        self.packing = Packing(model, self.files, pieces, quantize)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """`parameters`, a tied one under each of its keys."""
        return {key: self.parameters[first] for key, first in self.first_key.items() if first in self.parameters}

    def __call__(self, key: str, box: Box) -> Tensor:
        values = torch.zeros(box.shape, dtype=torch.float32)  # as a selection bias is that the files lack
        for piece in self.pieces[self.first_key[key]]:
            if (part := piece.box & box).volume == 0:
                continue
            if key in self.packing.matrices:
                values[part.within(box)] = self.packing.values(piece, part)
            else:
                self.files.read(piece, part, into=values[part.within(box)])
        return values

    def digest(self) -> str:
        """What `digest_of_frozen` gives for a model that was loaded from these files."""
        return _digest(checksum for key in self.parameters for checksum in self._checksums(key))

    def _checksums(self, key: str) -> Iterator[tuple[str, int]]:
        packing = self.packing
        if key not in packing.matrices:
            yield from ((key, _checksum(self(key, box), box)) for box in Box.whole(self.parameters[key].shape).chunks())
            return
        for piece in self.pieces[key]:
            for rows in packing.rows_of(key, piece.box).chunks():
                parts = packing.read(piece, rows, torch.device("cpu"))
                for (name, box), part in zip(packing.boxes(piece, rows).items(), parts, strict=True):
                    yield name, _checksum(part, box)


def _checksum(values: Tensor, box: Box) -> int:
    """The bits of each value in bf16, which holds any byte exactly, times odd numbers for its place.

    Modulo 2⁶⁴, the parts of a tensor add up.
    """
    total = values.bfloat16().view(torch.int16).long()
    for axis in reversed(box.ranges):
        total = (total * torch.arange(2 * axis.start + 1, 2 * axis.stop, 2, device=total.device)).sum(-1)
    return int(total)


def _digest(checksums: Iterable[tuple[str, int]]) -> str:
    totals: dict[str, int] = defaultdict(int)
    for key, checksum in checksums:
        totals[key] = (totals[key] + checksum) % 2**64
    return hashlib.sha256(repr(sorted(totals.items())).encode()).hexdigest()[:16]
