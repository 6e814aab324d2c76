"""A folder of arrays that is built once, whoever asks first, and is either whole or absent."""

import hashlib
import json
import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moe_layer.train.console import one_line
from moe_layer.train.data.cache.checked import FACTS, write_checksums
from moe_layer.train.data.config import DataConfig, DataError

FORMAT_VERSION = 3  # raise it when the same input would give other bytes. Entries of other formats are built again
Facts = dict[str, Any]
Build = Callable[[Path], Facts]  # writes files into a folder, and returns JSON about them


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


def entry_for(identity: Any, config: DataConfig) -> Path:
    """Returns the cache's folder for whatever the JSON `identity` describes."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe_layer", "data")
    return Path(config.cache_dir or default).expanduser() / f"v{FORMAT_VERSION}-{digest_of(identity)}"


def build_once(folder: Path, build: Build) -> Facts:
    """Returns what `build` said of the files that it wrote, now or earlier. A damaged folder is built again."""
    if (facts := facts_if_whole(folder)) is not None:
        return facts  # without the lock, so that a read-only cache works
    with locked(folder):
        return facts_if_whole(folder) or _build(folder, build)


def build_unless_taken(folder: Path, build: Build) -> None:
    """Does nothing if another process is building the folder."""
    with locked(folder, wait=False) as is_ours:
        if is_ours and facts_if_whole(folder) is None:
            _build(folder, build)


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Yields whether it holds the lock for writing `path`. The system releases a lock when its holder dies."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(f"{path}.lock", fallback_to_soft=False)
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()
    except (OSError, NotImplementedError) as error:  # the second where there is no flock
        raise DataError(
            f"cannot write the token cache in {path.parent}: {one_line(getattr(error, 'strerror', None) or error)}; "
            "set data.cache_dir to a folder on a file system with flock"
        ) from None


def _build(folder: Path, build: Build) -> Facts:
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
        return facts if whole and facts["format_version"] == FORMAT_VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
