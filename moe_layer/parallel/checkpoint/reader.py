"""Reads a checkpoint's tensors, checking them on the way, and without running any code that the files hold.

This file knows how torch.distributed.checkpoint (DCP) lays out its metadata.
"""

import io
import math
import os
import pickle
import zipfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, LoadPlan, LoadPlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorStorageMetadata
from torch.futures import Future

from moe_layer.core.boxes import Box, fill_box
from moe_layer.parallel.checkpoint.manifest import CHECKSUMS, DamagedCheckpointError, check_checksums, read_manifest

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


class CheckpointReader(FileSystemReader):
    """DCP's reader, for `dcp.load(..., storage_reader=...)`. It checks up front all but the tensors' own bytes.

    Stock DCP unpickles its metadata and any value that is not a tensor. Here the metadata may name only DCP's own
    records, and every value must be a tensor, which is read with `weights_only=True`.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._folder, self.manifest = folder, read_manifest(folder)
        self._chunks_in_use: dict[MetadataIndex, Tensor] = {}
        if self.manifest["format"] != 1 or (folder / CHECKSUMS).exists():
            check_checksums(folder)
        try:
            with open(folder / ".metadata", "rb") as file:
                self.metadata: Metadata = _RecordUnpickler(file).load()
            entries = self.metadata.state_dict_metadata
            self.tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
            with_gaps = [key for key, entry in self.tensors.items() if not _is_covered(entry)]
            shards = [(item.relative_path, item.offset + item.length) for item in self.metadata.storage_data.values()]
        except Exception as error:  # a broken pickle can raise nearly anything
            raise DamagedCheckpointError(folder, f".metadata cannot be read ({error})") from error
        if others := entries.keys() - self.tensors.keys():
            raise DamagedCheckpointError(folder, f"{min(others)} is not a tensor")
        if with_gaps:
            raise DamagedCheckpointError(folder, f".metadata lacks a part of {with_gaps[0]}")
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

    def read_chunk(self, key: str, chunk: ChunkStorageMetadata) -> Tensor:
        """One of `tensors[key].chunks`, as the rank that held it wrote it."""
        return self._read(MetadataIndex(key, chunk.offsets))

    def like(self, key: str) -> Tensor:
        """A tensor on the meta device with the stored one's shape and dtype."""
        entry = self.tensors[key]
        return torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")

    def fill(self, values: Tensor, key: str, box: Box) -> Tensor:
        """Copies a box of a stored tensor into `values`, and returns that.

        A chunk can only be read whole, so those of this call are kept for the next one, which may ask for a neighbour.
        """
        chunks = {
            Box.at(chunk.offsets, chunk.sizes): MetadataIndex(key, chunk.offsets) for chunk in self.tensors[key].chunks
        }
        needed = {index for stored, index in chunks.items() if (stored & box).volume > 0}
        kept = self._chunks_in_use = {index: chunk for index, chunk in self._chunks_in_use.items() if index in needed}

        def read(stored: Box, overlap: Box) -> Tensor:
            if chunks[stored] not in kept:
                kept[chunks[stored]] = self._read(chunks[stored])
            return kept[chunks[stored]][overlap.within(stored)]

        overlaps = fill_box(values, box, ((stored, stored) for stored in chunks), read)
        if sum(overlap.volume for overlap in overlaps) != box.volume:
            raise DamagedCheckpointError(self._folder, f".metadata lacks a part of {key}")
        return values

    def _read(self, index: MetadataIndex) -> Tensor:
        if (place := self.metadata.storage_data.get(index)) is None:
            raise DamagedCheckpointError(self._folder, f".metadata lacks a part of {index.fqn}")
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
            raise DamagedCheckpointError(
                self._folder, f"{index.fqn} in {place.relative_path} is not what was saved"
            ) from error

    def _check_shard(self, name: str, size: int) -> None:
        """Checks its length and its stamp. The same rank's shard of another save has valid checksums too."""
        path, stamp = self._folder / name, self.manifest.get("stamp", "").encode()
        if Path(name).name != name or not path.is_file():
            raise DamagedCheckpointError(self._folder, f"its shard {name} is missing")
        if path.stat().st_size < size + len(stamp):
            raise DamagedCheckpointError(self._folder, f"its shard {name} is cut short")
        with open(path, "rb") as file:
            file.seek(-len(stamp), os.SEEK_END)
            if file.read() != stamp:
                raise DamagedCheckpointError(self._folder, f"its shard {name} is not the one that was saved with it")


def _is_covered(entry: TensorStorageMetadata) -> bool:
    """Whether the chunks add up to the tensor. DCP would leave a gap as it was, and say nothing."""
    return sum(math.prod(chunk.sizes) for chunk in entry.chunks) == math.prod(entry.size)


class _RecordUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "pathlib" and name.endswith("Path"):
            return PurePosixPath  # where the checkpoint was written, which nothing uses
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _PLAIN_DATA.get(module, ()):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which is not plain data")
        return super().find_class(module, name)
