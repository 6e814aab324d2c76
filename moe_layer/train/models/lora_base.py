"""The base of a LoRA run: the frozen weights that its checkpoints name and do not hold."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from moe_layer.core.boxes import Box, fill_box
from moe_layer.hf.weights.digest import checksum, digest
from moe_layer.hf.weights.expert_codes import ExpertCodes
from moe_layer.hf.weights.filling import checked_pieces
from moe_layer.hf.weights.stored.files import WeightFiles
from moe_layer.hf.weights.stored.hub import Origin, snapshot_of
from moe_layer.hf.weights.stored.pieces import Piece, distinct_keys
from moe_layer.parallel.checkpoint.manifest import WEIGHTS

OWN_BASE = "lora-base"  # in the run folder, for weights that are in no transformers folder
_FIRST_FACTOR = re.compile(r"(.*)\.(?:lora_A\.\w+\.weight|lora_embedding_A\.\w+|lora\.a)")


def recorded_base(checkpoint: Path, manifest: dict[str, Any]) -> str:
    """An `Origin` as text. The run's own base moves with the run."""
    if "random_seed" in manifest["lora"]:
        raise ValueError(f"{checkpoint} adapts random quantised experts, which serve to time a job and are in no file")
    return manifest["lora"]["base"] or str(checkpoint.resolve().parent.parent / OWN_BASE)


def adapted_in(keys: Iterable[str]) -> list[str]:
    """The full names of the layers beside the experts whose adapters are among these keys of a checkpoint."""
    matches = (_FIRST_FACTOR.fullmatch(key.removeprefix(WEIGHTS)) for key in keys if key.startswith(WEIGHTS))
    return sorted(match[1] for match in matches if match)


class StoredBase:
    """A `Fetch` of fp32 values from a model's safetensors, by the keys of `model`, a skeleton without adapters.

    Quantised experts have the values that they compute with, also where `quantize` packed them.
    """

    def __init__(self, name: str, model: PreTrainedModel, quantize: str | None = None) -> None:
        self.files = WeightFiles(snapshot_of(Origin.at(name)))
        self.parameters = {key: parameter.detach().float() for key, parameter in model.named_parameters()}
        self.first_key = first_key = {key: keys[0] for keys in distinct_keys(model) for key in keys}
        self.pieces: dict[str, list[Piece]] = defaultdict(list)
        pieces = checked_pieces(model, self.files)
        for piece in sorted(pieces, key=lambda piece: piece.one_expert and _expert_of(piece)):
            self.pieces[first_key[piece.key]].append(piece)
        self.codes = ExpertCodes(model, self.files, pieces, quantize)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """`parameters`, a tied one under each of its keys."""
        return {key: self.parameters[first] for key, first in self.first_key.items() if first in self.parameters}

    def is_plain(self, key: str) -> bool:
        """Whether the model computes with this tensor's stored values, and not with quantised ones."""
        stored = [name for piece in self.pieces[self.first_key[key]] for name in piece.stored_keys]
        return key not in self.codes.matrices and not any(name in self.files.quantised for name in stored)

    def __call__(self, key: str, box: Box) -> Tensor:
        values = torch.zeros(box.shape, dtype=torch.float32)  # as a selection bias is that the files lack
        pieces = self.pieces[self.first_key[key]]
        if pieces and pieces[0].one_expert:  # they are in the order of their experts, and there may be hundreds
            start, stop = (
                bisect_left(pieces, expert, key=_expert_of) for expert in (box.ranges[0].start, box.ranges[0].stop)
            )
            pieces = pieces[start:stop]
        read = self.codes.values if key in self.codes.matrices else self.files.values
        fill_box(values, box, ((piece.box, piece) for piece in pieces), read)
        return values

    def digest(self) -> str:
        """What `digest_of_frozen` gives for a model that was loaded from these files."""
        return digest(part for key in self.parameters for part in self._checksums(key))

    def _checksums(self, key: str) -> Iterator[tuple[str, int]]:
        codes = self.codes
        if key not in codes.matrices:
            yield from ((key, checksum(self(key, box), box)) for box in Box.whole(self.parameters[key].shape).chunks())
            return
        for piece in self.pieces[key]:
            for rows in codes.rows_of(key, piece.box).chunks():
                parts = codes.read(piece, rows, torch.device("cpu"))
                for (name, box), part in zip(codes.boxes(piece, rows).items(), parts, strict=True):
                    yield name, checksum(part, box)


def _expert_of(piece: Piece) -> int:
    return piece.box.ranges[0].start
