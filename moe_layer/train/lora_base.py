"""The base of a LoRA run: the frozen weights that its checkpoints name and do not hold."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from moe_layer.hf.weights.loading import WeightFiles, checked_pieces
from moe_layer.hf.weights.pieces import Box, Piece, distinct_keys
from moe_layer.hf.weights.skeleton import shares
from moe_layer.lora.peft_layers import plain_key
from moe_layer.parallel.ranks import from_every_rank

OWN_BASE = "lora-base"  # in the run folder, for weights that are in no transformers folder


def recorded_base(checkpoint: Path, manifest: dict[str, Any]) -> str:
    """A hub name or an absolute path. The run's own base moves with the run."""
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
    """A `Fetch` of fp32 values from a model's safetensors, by the keys of `model`, a skeleton without adapters."""

    def __init__(self, name: str, model: PreTrainedModel) -> None:
        self.files = WeightFiles(name, None)
        self.parameters = {key: parameter.detach().float() for key, parameter in model.named_parameters()}
        first_key = {key: keys[0] for keys in distinct_keys(model) for key in keys}
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        for piece in checked_pieces(model, self.files):
            self.pieces[first_key[piece.key]].append(piece)

    def __call__(self, key: str, box: Box) -> Tensor:
        values = torch.zeros(box.shape, dtype=torch.float32)  # as a selection bias is that the files lack
        for piece in self.pieces[key]:
            if (part := piece.box & box).volume > 0:
                self.files.read(piece, part, into=values[part.within(box)])
        return values

    def digest(self) -> str:
        """What `digest_of_frozen` gives for a model that was loaded from these files."""
        chunks = ((key, chunk) for key, whole in self.parameters.items() for chunk in Box.whole(whole.shape).chunks())
        return _digest((key, _checksum(self(key, chunk), chunk)) for key, chunk in chunks)


def _checksum(values: Tensor, box: Box) -> int:
    """The bits of each value in bf16, times odd numbers for its place. Modulo 2⁶⁴, the parts of a tensor add up."""
    total = values.bfloat16().view(torch.int16).long()
    for axis in reversed(box.ranges):
        total = (total * torch.arange(2 * axis.start + 1, 2 * axis.stop, 2, device=total.device)).sum(-1)
    return int(total)


def _digest(checksums: Iterable[tuple[str, int]]) -> str:
    totals: dict[str, int] = defaultdict(int)
    for key, checksum in checksums:
        totals[key] = (totals[key] + checksum) % 2**64
    return hashlib.sha256(repr(sorted(totals.items())).encode()).hexdigest()[:16]
