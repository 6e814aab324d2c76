"""Writes a checkpoint's shards, and then the manifest and the checksums that make it whole."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from moe_layer.parallel.checkpoint.manifest import MANIFEST, write_checksums


class CheckpointWriter(dcp.FileSystemWriter):
    """DCP's writer, for `dcp.save(..., storage_writer=...)`. Each shard ends in `stamp`, which is unique to the save.

    `on_finish` runs on rank 0 when every rank's shards are on disk, and has to call `write_manifest`.
    """

    def __init__(self, folder: Path, stamp: str, on_finish: Callable[[], None]) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # or its thread would start CUDA on the first GPU
        self._folder, self._stamp, self._on_finish = folder, stamp, on_finish
        torch.serialization.set_crc32_options(True)  # the default, which the reader relies on

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            written = super().write_data(*args, **kwargs)
        except RuntimeError as error:  # torch.save reports a full disk as an "unexpected pos"
            raise system_error_behind(error) or error from None
        for name in {result.storage_data.relative_path for result in written.value()}:
            with open(self._folder / name, "ab") as shard:
                shard.write(self._stamp.encode())
            sync(self._folder / name)
        return written

    def finish(self, *args: Any, **kwargs: Any) -> None:
        super().finish(*args, **kwargs)
        self._on_finish()


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    """Writes the manifest and the checksums of all that `folder` holds by now, and flushes every file to the disk."""
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
    write_checksums(folder)
    for path in (*folder.rglob("*"), folder):
        sync(path)


def first_failure(error: dcp.CheckpointException) -> str:
    """DCP's own message is every rank's traceback."""
    rank, (cause, _) = min(error.failures.items())
    return f"on rank {rank}, {cause}"


def system_error_behind(error: BaseException | None) -> OSError | None:
    while error is not None and not isinstance(error, OSError):
        error = error.__context__
    return error


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of files, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
