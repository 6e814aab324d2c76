"""What a `Trainer` checkpoint holds to resume one of our models in any layout. docs/trainers.md has the format.

It is a checkpoint like those of `train.py`, in a folder of its own beside `Trainer`'s files.
"""

import uuid
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from moe_layer.core.boxes import Box
from moe_layer.hf.trainers.first_format import FirstFormat
from moe_layer.optim.optimizer import RuleOptimizer
from moe_layer.parallel import global_state_dict, local_part
from moe_layer.parallel.checkpoint.manifest import FORMAT, WEIGHTS, check_checksums, check_files, read_manifest, sha256
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.parallel.checkpoint.writer import CheckpointWriter, first_failure, write_manifest
from moe_layer.parallel.groups import world_size
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.ranks import failing_together, from_every_rank, host_group, rank

FOLDER = "moe_layer_state"
_OPTIMIZER = "optimizer."
_REPLICATED = "replicated.pt"  # the optimizer's groups, and the part of its state that is the same on every rank
_TRAINERS_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth", "trainer_state.json")
_ENGINES_FILES = ("global_step*", "latest", "pytorch_model_fsdp*", "optimizer*", "*.safetensors")


class Record(Protocol):
    """Stored tensors by key: a model's, or the sharded ones of an optimizer."""

    likes: dict[str, Tensor]  # on the meta device
    replicated: dict[str, Any]

    def fill(self, key: str, values: Tensor, box: Box) -> None: ...


def save(checkpoint: Path, model: nn.Module, optimizer: Optimizer | None, manifest: dict[str, Any]) -> None:
    """Call it after `Trainer` has written its files: on all ranks of a sharded model, else on those that save."""
    folder, together = checkpoint / FOLDER, is_split(model)
    entries = {} if optimizer is None else _optimizer_entries(model, optimizer)
    tensors = {WEIGHTS + key: tensor for key, tensor in changing_tensors(model).items()}
    tensors |= {_OPTIMIZER + key: entries.pop(key) for key in list(entries) if isinstance(entries[key], DTensor)}
    stamp = from_every_rank(uuid.uuid4().hex[:8], host_group())[0] if together else uuid.uuid4().hex[:8]

    def finish() -> None:
        if entries:
            torch.save(entries, folder / _REPLICATED)
        theirs = [path for path in checkpoint.iterdir() if any(fnmatch(path.name, name) for name in _TRAINERS_FILES)]
        files = {path.name: sha256(path) for path in sorted(theirs)}
        write_manifest(folder, {"format": FORMAT, "stamp": stamp, **manifest, "files": files})
        CheckpointReader(folder)  # finds a shard that went to another disk

    try:
        writer, group = CheckpointWriter(folder, stamp, finish), host_group() if together else None
        dcp.save(tensors, storage_writer=writer, process_group=group, no_dist=not together)
    except dcp.CheckpointException as error:
        raise OSError(f"cannot save {checkpoint}; earlier checkpoints are intact: {first_failure(error)}") from error


def vouch_for_files(checkpoint: Path, manifest: dict[str, Any]) -> None:
    """For a checkpoint that another engine has written: the state is a manifest alone. Call it on every rank."""
    with failing_together(group=host_group()):
        names = sorted(path.relative_to(checkpoint).as_posix() for path in checkpoint.rglob("*") if path.is_file())
    listed = sorted(set().union(*from_every_rank(names, host_group())))  # a network cache may hide others' new files
    with failing_together(group=host_group()):
        own = {name: sha256(checkpoint / name) for name in listed[rank() :: world_size()] if _is_state(name)}
    files = {name: digest for theirs in from_every_rank(own, host_group()) for name, digest in theirs.items()}
    with failing_together(group=host_group()):
        if rank() == 0:
            write_manifest(checkpoint / FOLDER, {"format": FORMAT, **manifest, "files": dict(sorted(files.items()))})


def checked_manifest(checkpoint: Path) -> dict[str, Any]:
    """The manifest, once the ranks between them have compared its files with their checksums."""
    if FirstFormat.is_in(checkpoint / FOLDER, "weights"):
        return {}
    with failing_together(group=host_group()):
        check_checksums(checkpoint / FOLDER)
        manifest = read_manifest(checkpoint / FOLDER)
        check_files(checkpoint, dict(list(manifest["files"].items())[rank() :: world_size()]))
    return manifest


def _is_state(name: str) -> bool:
    """Whether a resume may read this file. A user may well edit the others, such as the model card."""
    return any(fnmatch(name, pattern) for pattern in (*_TRAINERS_FILES, *_ENGINES_FILES))


class StoredState:
    """The state in a checkpoint. Opening it checks all but the tensors' bytes, which are checked on reading."""

    def __init__(self, checkpoint: Path) -> None:
        self.checkpoint, folder = checkpoint, checkpoint / FOLDER
        self.manifest: dict[str, Any] = {}  # format 1 has none
        self.weights: Record
        self.optimizer: Record | None
        if FirstFormat.is_in(folder, "weights"):
            self.weights = FirstFormat(folder, "weights")
            self.optimizer = FirstFormat(folder, "optimizer") if FirstFormat.is_in(folder, "optimizer") else None
            return
        reader = CheckpointReader(folder)
        self.manifest, self.weights, self.optimizer = reader.manifest, _Prefixed(reader, WEIGHTS, {}), None
        if (folder / _REPLICATED).is_file():
            replicated = torch.load(folder / _REPLICATED, map_location="cpu", weights_only=True)
            self.optimizer = _Prefixed(reader, _OPTIMIZER, replicated)

    def check_trainers_files(self) -> None:
        check_files(self.checkpoint, self.manifest.get("files", {}))

    @torch.no_grad()
    def load_weights(self, model: nn.Module) -> None:
        weights = changing_tensors(model)
        with failing_together(is_split(model), host_group() if is_split(model) else None):
            if differing := weights.keys() ^ self.weights.likes.keys():
                raise ValueError(f"{self.checkpoint} is of another model: only one of the two trains {min(differing)}")
            self._fill(self.weights, weights)

    @torch.no_grad()
    def load_optimizer(self, model: nn.Module, optimizer: Optimizer) -> None:
        record, parameters = self.optimizer, dict(model.named_parameters())
        assert record is not None
        number_of = {name: number for number, name in enumerate(_names(model, optimizer))}
        entries = dict(record.replicated)
        groups = [
            group | {"params": [number_of.get(name) for name in group["params"]]} for group in entries.pop("groups")
        ]
        if [group["params"] for group in groups] != [
            group["params"] for group in optimizer.state_dict()["param_groups"]
        ]:
            raise ValueError(f"the optimizer of {self.checkpoint} has other parameter groups than this one")

        # Our optimizers lend their own state, which may lie on the host, so that there is no second copy of it.
        if isinstance(optimizer, RuleOptimizer):
            optimizer.named_state()
        sharded = {}
        for key, like in record.likes.items():
            name, _, entry = key.rpartition(":")
            own = optimizer.state.get(parameters[name], {}).get(entry)
            sharded[key] = (
                own
                if own is not None and own.dtype == like.dtype
                else torch.empty_like(parameters[name], dtype=like.dtype)
            )
        with failing_together(is_split(model), host_group() if is_split(model) else None):
            self._fill(record, sharded)
        state: dict[int, dict[str, Any]] = {}
        for key, value in (entries | sharded).items():
            name, _, entry = key.rpartition(":")
            state.setdefault(number_of[name], {})[entry] = value
        optimizer.load_state_dict({"state": state, "param_groups": groups})

    def _fill(self, record: Record, tensors: dict[str, Tensor]) -> None:
        for key, tensor in tensors.items():
            if (shape := record.likes[key].shape) != tensor.shape:
                raise ValueError(f"{key} has shape {list(shape)} in {self.checkpoint}, and {list(tensor.shape)} here")
        for key, tensor in tensors.items():
            local, region = local_part(tensor)
            record.fill(key, local, Box.at((axis.start for axis in region), local.shape))


class _Prefixed:
    """A `Record` of those tensors of a checkpoint whose keys start with `prefix`."""

    def __init__(self, reader: CheckpointReader, prefix: str, replicated: dict[str, Any]) -> None:
        self._reader, self._prefix, self.replicated = reader, prefix, replicated
        self.likes = {key.removeprefix(prefix): reader.like(key) for key in reader.tensors if key.startswith(prefix)}

    def fill(self, key: str, values: Tensor, box: Box) -> None:
        self._reader.fill(values, self._prefix + key, box)


def changing_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that train, a tied one once, and the buffers."""
    every, distinct = dict(model.named_parameters(remove_duplicate=False)), dict(model.named_parameters())
    left_out = {key for key, parameter in every.items() if not parameter.requires_grad or key not in distinct}
    return {key: tensor for key, tensor in global_state_dict(model).items() if key not in left_out}


def _optimizer_entries(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Its state as "PARAMETER:ENTRY", and its "groups", which list their parameters by name."""
    names, saved = _names(model, optimizer), optimizer.state_dict()
    groups = [group | {"params": [names[number] for number in group["params"]]} for group in saved["param_groups"]]
    state = {
        f"{names[number]}:{entry}": value for number, own in saved["state"].items() for entry, value in own.items()
    }
    return {"groups": groups, **state}


def _names(model: nn.Module, optimizer: Optimizer) -> list[str]:
    """The parameters' names, by their numbers in the optimizer's state dict."""
    name_of = {parameter: name for name, parameter in model.named_parameters()}
    return [name_of[parameter] for group in optimizer.param_groups for parameter in group["params"]]
