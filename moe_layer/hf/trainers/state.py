"""What a `Trainer` checkpoint holds to resume a sharded or adapted model, in any layout. See docs/trainers.md.

A record is a flat dict. Each rank writes its parts of the sharded tensors to a safetensors file of its own, and the
rest, which is the same on all ranks, goes into one file that is read with `weights_only=True`.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moe_layer.core.boxes import Box
from moe_layer.parallel import global_state_dict, local_part
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.ranks import failing_together, rank

FORMAT = 1
_FOLDER = "moe_layer_state"


def has_weights(checkpoint: Path) -> bool:
    return _index(checkpoint, "weights").is_file()


def has_optimizer(checkpoint: Path) -> bool:
    return _index(checkpoint, "optimizer").is_file()


def save_weights(checkpoint: Path, model: nn.Module, writes_index: bool) -> None:
    weights = _changing_tensors(model)
    with failing_together(is_split(model)):
        _save(checkpoint, "weights", weights, writes_index)


@torch.no_grad()
def load_weights(checkpoint: Path, model: nn.Module) -> None:
    weights = _changing_tensors(model)
    with failing_together(is_split(model)):
        record = _Record(checkpoint, "weights")
        if differing := weights.keys() ^ record.keys:
            raise ValueError(f"{checkpoint} is of another model: only one of the two trains {min(differing)}")
        record.fill(weights)


def save_optimizer(checkpoint: Path, model: nn.Module, optimizer: Optimizer, writes_index: bool) -> None:
    names, saved = _names(model, optimizer), optimizer.state_dict()
    record: dict[str, Any] = {
        "groups": [group | {"params": [names[number] for number in group["params"]]} for group in saved["param_groups"]]
    }
    for number, entries in saved["state"].items():
        record |= {f"{names[number]}:{entry}": value for entry, value in entries.items()}
    with failing_together():
        _save(checkpoint, "optimizer", record, writes_index)


@torch.no_grad()
def load_optimizer(checkpoint: Path, model: nn.Module, optimizer: Optimizer) -> None:
    names, parameters = _names(model, optimizer), dict(model.named_parameters())
    with failing_together(is_split(model)):
        record = _Record(checkpoint, "optimizer")
        groups = record.shared.pop("groups")
        number_of = {name: number for number, name in enumerate(names)}
        groups = [group | {"params": [number_of.get(name) for name in group["params"]]} for group in groups]
        if [group["params"] for group in groups] != [g["params"] for g in optimizer.state_dict()["param_groups"]]:
            raise ValueError(f"the optimizer of {checkpoint} has other parameter groups than this one")

        sharded = {key: torch.empty_like(parameters[key.rpartition(":")[0]]) for key in record.shapes}
        record.fill(sharded)
    entries: dict[int, dict[str, Any]] = {}
    for key, value in (record.shared | sharded).items():
        name, _, entry = key.rpartition(":")
        entries.setdefault(number_of[name], {})[entry] = value
    optimizer.load_state_dict({"state": entries, "param_groups": groups})


def _changing_tensors(model: nn.Module) -> dict[str, Tensor]:
    tensors = global_state_dict(model)
    frozen = {key for key, parameter in model.named_parameters(remove_duplicate=False) if not parameter.requires_grad}
    tied = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
    return {key: tensor for key, tensor in tensors.items() if key not in frozen and key not in tied}


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """Of the parameters, by their numbers in the optimizer's state dict."""
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    return [name_of[parameter] for group in optimizer.param_groups for parameter in group["params"]]


def _index(checkpoint: Path, kind: str) -> Path:
    return checkpoint / _FOLDER / f"{kind}.pt"


def _save(checkpoint: Path, kind: str, record: dict[str, Any], writes_index: bool) -> None:
    index = _index(checkpoint, kind)
    sharded = {key: value for key, value in record.items() if isinstance(value, DTensor)}
    ranks = dist.get_world_size() if sharded else 0
    if sharded or writes_index:
        index.parent.mkdir(parents=True, exist_ok=True)
    if sharded:
        parts = {key: local_part(tensor) for key, tensor in sharded.items()}
        offsets = {key: [axis.start for axis in region] for key, (_, region) in parts.items()}
        tensors = {key: local.contiguous() for key, (local, _) in parts.items()}
        save_file(tensors, index.with_name(f"{kind}-{rank():05d}.safetensors"), {"offsets": json.dumps(offsets)})
    if writes_index:
        shared = {key: value for key, value in record.items() if key not in sharded}
        shapes = {key: list(tensor.shape) for key, tensor in sharded.items()}
        torch.save({"format": FORMAT, "ranks": ranks, "shapes": shapes, "shared": shared}, index)


class _Record:
    def __init__(self, checkpoint: Path, kind: str) -> None:
        self.checkpoint, path = checkpoint, _index(checkpoint, kind)
        if not path.is_file():
            raise ValueError(
                f"a sharded model cannot resume from {checkpoint}, which has no {_FOLDER}/{path.name}: it was saved "
                "with save_only_model, or by an unsharded model. Start a new run from its weights with "
                "hf.from_pretrained"
            )
        index = torch.load(path, map_location="cpu", weights_only=True)
        if index["format"] > FORMAT:
            raise ValueError(f"{path} has format {index['format']}, and this moe_layer reads up to {FORMAT}: upgrade")
        self.shapes, self.shared = index["shapes"], index["shared"]
        self.keys = self.shapes.keys() | self.shared.keys()
        self.files = [path.with_name(f"{kind}-{peer:05d}.safetensors") for peer in range(index["ranks"])]

    def fill(self, tensors: dict[str, Tensor]) -> None:
        """Reads this rank's part of each. Files that are not there may be another node's, and not needed here."""
        parts, seen = {}, {key: set[Box]() for key in tensors}
        for key, tensor in tensors.items():
            shape = self.shapes[key] if key in self.shapes else list(self.shared[key].shape)
            if shape != list(tensor.shape):
                raise ValueError(f"{key} has shape {shape} in {self.checkpoint}, and {list(tensor.shape)} here")
            local, region = local_part(tensor)
            parts[key] = local, Box.at((axis.start for axis in region), local.shape)

        def take(key: str, held: Box, read: Callable[[Any], Tensor]) -> None:
            local, box = parts[key]
            if (overlap := held & box).volume > 0:
                local[overlap.within(box)] = read(overlap.within(held))
                seen[key].add(overlap)

        for key in self.shared.keys() & tensors.keys():
            take(key, Box.whole(self.shared[key].shape), self.shared[key].__getitem__)
        for path in filter(Path.is_file, self.files):
            try:
                with safe_open(path, "pt") as file:
                    for key, offsets in json.loads(file.metadata()["offsets"]).items():
                        stored = file.get_slice(key)
                        take(key, Box.at(offsets, stored.get_shape()), stored.__getitem__)
            except SafetensorError as error:
                raise ValueError(f"{path} is damaged: {error}") from error
        for key, (_, box) in parts.items():
            if sum(overlap.volume for overlap in seen[key]) != box.volume:
                missing = ", ".join(path.name for path in self.files if not path.is_file())
                raise ValueError(f"{self.checkpoint} lacks a part of {key}. These files are missing: {missing}")
