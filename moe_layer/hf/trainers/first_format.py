"""Reads format 1 of the state in a `Trainer` checkpoint, which had no checksums.

For the weights and for the optimizer, NAME.pt has the shapes of the sharded tensors and whatever is the same on all
ranks. NAME-RANK.safetensors has that rank's parts, with their offsets in its metadata.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moe_layer.core.boxes import Box, fill_box
from moe_layer.hf.weights.stored.tensor_files import DTYPES
from moe_layer.parallel.checkpoint.manifest import DamagedCheckpointError


class FirstFormat:
    """A `Record`. Files that are not there may be another node's, and not needed here."""

    def __init__(self, folder: Path, name: str) -> None:
        index = torch.load(folder / f"{name}.pt", map_location="cpu", weights_only=True)
        self._folder, self.replicated = folder, index["shared"]
        self.likes: dict[str, Tensor] = {}
        self._parts: dict[str, dict[Box, Any]] = defaultdict(dict)  # tensors, or safetensors' slices
        for key, tensor in self.replicated.items() if name == "weights" else ():
            self.likes[key], self._parts[key][Box.whole(tensor.shape)] = tensor.to("meta"), tensor
        for path in filter(Path.is_file, (folder / f"{name}-{rank:05d}.safetensors" for rank in range(index["ranks"]))):
            try:
                file = safe_open(path, "pt")
            except SafetensorError as error:
                raise DamagedCheckpointError(folder, f"{path.name} cannot be read ({error})") from error
            for key, offsets in json.loads(file.metadata()["offsets"]).items():
                part = file.get_slice(key)
                self._parts[key][Box.at(offsets, part.get_shape())] = part
                self.likes[key] = torch.empty(index["shapes"][key], dtype=DTYPES[part.get_dtype()], device="meta")
        if missing := index["shapes"].keys() - self.likes.keys():
            raise DamagedCheckpointError(folder, f"no file holds {min(missing)}")

    @staticmethod
    def is_in(folder: Path, name: str) -> bool:
        return (folder / f"{name}.pt").is_file()

    def fill(self, key: str, values: Tensor, box: Box) -> None:
        parts = self._parts[key]
        overlaps = fill_box(
            values, box, zip(parts, parts, strict=True), lambda held, part: parts[held][part.within(held)]
        )
        if sum(overlap.volume for overlap in overlaps) != box.volume:
            raise DamagedCheckpointError(self._folder, f"a file with a part of {key} is missing")
