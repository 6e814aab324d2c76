"""A training checkpoint's files, checked as they are read, and read without running any code that they hold.

`docs/checkpoints.md` has the format. This file knows how torch.distributed.checkpoint (DCP) lays out its metadata.
"""

import hashlib
import io
import json
import math
import os
import pickle
import re
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader, LoadPlan, LoadPlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorStorageMetadata
from torch.futures import Future

FORMAT = 2  # 1 had no checksums file, no stamp on its shards, and no place in the data but its step
MANIFEST = "checkpoint.json"
CHECKSUMS = "SHA256SUMS"  # of every file but the shards, whose tensors carry their own
SHARD_SUFFIX = ".distcp"
WEIGHTS = "model."  # followed by the model's own state_dict key

_STEP_FOLDER = re.compile(r"step-(\d+)")
_PLAIN_DATA = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


class DamagedCheckpointError(ValueError):
    """Its files are not what was saved."""


def step_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """The run's checkpoints, oldest first. One gets its name only when it is whole."""
    matches = ((_STEP_FOLDER.fullmatch(path.name), path) for path in (run_dir / "checkpoints").glob("step-*"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def find_checkpoint(path: str | Path) -> Path:
    """`path` itself if it is a checkpoint, else the newest one of the run in that folder."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists() or (path / ".metadata").exists():
        return path
    if found := list_checkpoints(path.parent if path.name == "checkpoints" and path.is_dir() else path):
        return found[-1]
    raise ValueError(f"{path} is neither a checkpoint nor a run folder that holds one")


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        version = int(manifest["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({error})") from error
    if version > FORMAT:
        raise ValueError(f"{folder} has format {version} and this moe_layer reads up to {FORMAT}: upgrade moe_layer")
    return manifest


def write_checksums(folder: Path) -> None:
    """In the format of `sha256sum`."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != SHARD_SUFFIX)
    names = {path.relative_to(folder).as_posix() for path in files} - {CHECKSUMS}
    # The manifest comes last, so that a list that was cut short is one without it.
    lines = (f"{_sha256(folder / name)}  {name}\n" for name in (*sorted(names - {MANIFEST}), MANIFEST))
    (folder / CHECKSUMS).write_text("".join(lines), encoding="utf-8")


class CheckpointReader(FileSystemReader):
    """DCP's reader, for `dcp.load(..., storage_reader=...)`. It checks up front all but the tensors' own bytes.

    Stock DCP unpickles its metadata and any value that is not a tensor. Here the metadata may name only DCP's own
    records, and every value must be a tensor, which is read with `weights_only=True`.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder, self.manifest = folder, read_manifest(folder)
        if self.manifest["format"] != 1 or (folder / CHECKSUMS).exists():
            _check_small_files(folder)
        try:
            with open(folder / ".metadata", "rb") as file:
                self.metadata: Metadata = _RecordUnpickler(file).load()
            entries = self.metadata.state_dict_metadata
            self.tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
            with_gaps = [key for key, entry in self.tensors.items() if not _is_covered(entry)]
            shards = [(item.relative_path, item.offset + item.length) for item in self.metadata.storage_data.values()]
        except Exception as error:  # a broken pickle can raise nearly anything
            raise _damaged(folder, f".metadata cannot be read ({error})") from error
        if others := entries.keys() - self.tensors.keys():
            raise _damaged(folder, f"{min(others)} is not a tensor")
        if with_gaps:
            raise _damaged(folder, f".metadata lacks a part of {with_gaps[0]}")
        for name, size in dict(sorted(shards)).items():
            self._check_shard(name, size)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        for item in plan.items:
            region = tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(self._read(item.storage_index)[region]))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def read_chunk(self, key: str, chunk: ChunkStorageMetadata) -> torch.Tensor:
        """One of `tensors[key].chunks`, as the rank that held it wrote it."""
        return self._read(MetadataIndex(key, chunk.offsets))

    def _read(self, index: MetadataIndex) -> torch.Tensor:
        if (place := self.metadata.storage_data.get(index)) is None:
            raise _damaged(self._folder, f".metadata lacks a part of {index.fqn}")
        with open(self._folder / place.relative_path, "rb") as file:
            file.seek(place.offset)
            stored = io.BytesIO(file.read(place.length))
        # A chunk is what torch.save wrote: a zip archive, with checksums that torch.load does not look at.
        try:
            if zipfile.ZipFile(stored).testzip() is not None:
                raise ValueError("its checksum differs")
            stored.seek(0)
            return torch.load(stored, map_location="cpu", weights_only=True)
        except (ValueError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError) as error:
            raise _damaged(self._folder, f"{index.fqn} in {place.relative_path} is not what was saved") from error

    def _check_shard(self, name: str, size: int) -> None:
        """The stamp tells it from the same rank's shard of another save, whose tensors have valid checksums too."""
        path, stamp = self._folder / name, self.manifest.get("stamp", "").encode()
        if Path(name).name != name or not path.is_file():
            raise _damaged(self._folder, f"its shard {name} is missing")
        if path.stat().st_size < size + len(stamp):
            raise _damaged(self._folder, f"its shard {name} is cut short")
        with open(path, "rb") as file:
            file.seek(-len(stamp), os.SEEK_END)
            if file.read() != stamp:
                raise _damaged(self._folder, f"its shard {name} is not the one that was saved with it")


def _check_small_files(folder: Path) -> None:
    try:
        lines = (folder / CHECKSUMS).read_text(encoding="utf-8").splitlines()
        digests = {name: digest for digest, name in (line.split(maxsplit=1) for line in lines)}
    except (OSError, ValueError) as error:
        raise _damaged(folder, f"{CHECKSUMS} cannot be read ({error})") from error
    if MANIFEST not in digests:
        raise _damaged(folder, f"{CHECKSUMS} is cut short")
    for name, digest in digests.items():
        if not (folder / name).is_file():
            raise _damaged(folder, f"its {name} is missing")
        if _sha256(folder / name) != digest:
            raise _damaged(folder, f"{name} differs from its checksum in {CHECKSUMS}")


def _sha256(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def _is_covered(entry: TensorStorageMetadata) -> bool:
    """DCP leaves what no chunk covers as it was."""
    return sum(math.prod(chunk.sizes) for chunk in entry.chunks) == math.prod(entry.size)


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePosixPath  # where the checkpoint was written, which nothing uses
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        return super().find_class(module, name)


def _damaged(folder: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"the checkpoint {folder} is damaged: {reason}")
