"""A folder of arrays that is built once, whoever asks first, and is either whole or absent."""

import json
import os
import shutil
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moe_layer.train.console import one_line
from moe_layer.train.data.checked import FACTS, write_checksums
from moe_layer.train.data.config import DataError

FORMAT_VERSION = 2  # raise it when the same input would give other bytes
Facts = dict[str, Any]


def build_once(folder: Path, build: Callable[[Path], Facts], on_wait: Callable[[], None]) -> Facts:
    """What `build` said of the files that it wrote, now or earlier. A damaged folder is built again."""
    if (facts := facts_if_whole(folder)) is not None:
        return facts  # without the lock, so that a read-only cache works
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{folder}.lock", fallback_to_soft=False)  # the system releases it when its holder dies
        try:
            lock.acquire(timeout=1)
        except Timeout:
            on_wait()
            lock.acquire()
        try:
            return facts_if_whole(folder) or _build(folder, build)
        finally:
            lock.release()
    except (OSError, NotImplementedError) as error:  # the second where there is no flock
        raise DataError(
            f"cannot write the token cache in {folder.parent}: {one_line(getattr(error, 'strerror', None) or error)}; "
            "set data.cache_dir to a folder on a file system with flock"
        ) from None


def _build(folder: Path, build: Callable[[Path], Facts]) -> Facts:
    """A lock may hold on one node alone. So each node has a draft of its own, and the first whole one is kept."""
    partial = folder.with_name(f"{folder.name}.{socket.gethostname()}.partial")
    shutil.rmtree(partial, ignore_errors=True)  # left by a process that was killed
    partial.mkdir()
    try:
        facts = {"format_version": FORMAT_VERSION, **build(partial)}
        for file in list(partial.glob("*.bin")):
            write_checksums(file)
        facts["files"] = {file.name: file.stat().st_size for file in partial.iterdir()}
        (partial / FACTS).write_text(json.dumps(facts, indent=2))
        for file in partial.iterdir():
            with open(file, "rb+") as written:
                os.fsync(written.fileno())
        if (theirs := facts_if_whole(folder)) is not None:
            return theirs
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return facts


def facts_if_whole(folder: Path) -> Facts | None:
    try:
        facts = json.loads((folder / FACTS).read_text())
        whole = all((folder / name).stat().st_size == size for name, size in facts["files"].items())
        return facts if whole and facts["format_version"] in (1, FORMAT_VERSION) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
