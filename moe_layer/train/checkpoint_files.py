"""A training checkpoint's files, read without running any code that they hold. `docs/checkpoints.md` has the format.

The only file that knows how torch.distributed.checkpoint (DCP) lays out its metadata.
"""

import json
import pickle
import re
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorStorageMetadata

FORMAT = 1
MANIFEST = "checkpoint.json"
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


class CheckpointReader(FileSystemReader):
    """DCP's reader, for `dcp.load(..., storage_reader=...)`. It checks up front that every shard is there.

    Stock DCP unpickles its metadata and any value that is not a tensor. Here the metadata may name only DCP's own
    records, and every value must be a tensor, which DCP reads with `weights_only=True`.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.manifest = read_manifest(folder)
        try:
            with open(folder / ".metadata", "rb") as file:
                self.metadata: Metadata = _RecordUnpickler(file).load()
            entries = self.metadata.state_dict_metadata
            shards = [(item.relative_path, item.offset + item.length) for item in self.metadata.storage_data.values()]
        except Exception as error:  # a broken pickle can raise nearly anything
            raise _damaged(folder, f".metadata cannot be read ({error})") from error
        self.tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
        if others := entries.keys() - self.tensors.keys():
            raise _damaged(folder, f"{min(others)} is not a tensor")
        for name, size in dict(sorted(shards)).items():
            if Path(name).name != name or not (folder / name).is_file():
                raise _damaged(folder, f"its shard {name} is missing")
            if (folder / name).stat().st_size < size:
                raise _damaged(folder, f"its shard {name} is cut short")

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata

    def read_chunk(self, key: str, chunk: ChunkStorageMetadata) -> torch.Tensor:
        """One of `tensors[key].chunks`, as the rank that held it wrote it."""
        place = self.metadata.storage_data[MetadataIndex(key, chunk.offsets)]
        try:
            with open(Path(self.path) / place.relative_path, "rb") as file:
                return torch.load(self._slice_file(file, place), map_location="cpu", weights_only=True)
        except (RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise _damaged(Path(self.path), f"{key} cannot be read from {place.relative_path}") from error


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePosixPath  # where the checkpoint was written, which nothing uses
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        return super().find_class(module, name)


def _damaged(folder: Path, reason: str) -> ValueError:
    return ValueError(f"the checkpoint {folder} is damaged: {reason}")
