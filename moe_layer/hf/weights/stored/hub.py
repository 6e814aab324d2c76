"""A model's name as a folder on this machine, which holds one revision of its files.

The hub is asked once which commit a name stands for and which files that has. All else is read from the folder. So a
push during a load cannot mix two revisions, and a file that is not there is one that the model does not have.
"""

import os
import re
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError, RevisionNotFoundError
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moe_layer.hf.weights.stored.other_files import is_carried
from moe_layer.hf.weights.stored.tensor_files import read_json
from moe_layer.parallel.ranks import failing_together, from_every_rank, host_group, rank

_COMMIT = re.compile(r"[0-9a-f]{40}")
_DOWNLOADS_AT_A_TIME = 8
_TIMEOUT_SECONDS = 30


class HubOutageError(OSError):
    """The hub did not answer, so nothing is known of what it holds."""


@dataclass(frozen=True)
class Origin:
    """Where a model is published. As text it is a path, a hub name, or NAME@REVISION."""

    name: str  # on the hub, or an absolute path
    revision: str | None = None

    @classmethod
    def at(cls, name: str | os.PathLike[str], revision: str | None = None) -> "Origin":
        path = os.path.expanduser(name)
        if os.path.isdir(path) or os.path.isabs(path):
            return cls(os.path.abspath(path))
        repository, _, named = str(name).partition("@")
        return cls(repository, revision or named or None)

    def __str__(self) -> str:
        return self.name if self.revision is None else f"{self.name}@{self.revision}"


@dataclass(frozen=True)
class Snapshot:
    """One revision of a model's files. Those that are not weights are in `folder` already."""

    origin: Origin  # its revision is a commit
    folder: Path
    on_hub: tuple[str, ...] = ()  # the files that can be downloaded; none for a local folder, or offline

    def with_weights(self, *, together: bool = False) -> Path:
        """Downloads the weights and all that an export carries over. With `together`, every rank must call it."""
        index, weights = self.folder / SAFE_WEIGHTS_INDEX_NAME, {SAFE_WEIGHTS_NAME, ADAPTER_SAFE_WEIGHTS_NAME}
        if SAFE_WEIGHTS_INDEX_NAME in self.on_hub and SAFE_WEIGHTS_NAME not in self.on_hub:
            weights |= set(read_json(index).get("weight_map", {}).values())
        self.download([name for name in self.on_hub if name in weights or is_carried(name)], together)
        return self.folder

    def download(self, names: list[str], together: bool) -> None:
        """One rank of each host goes first, and the others then find the files in its cache."""
        if not together or not self.on_hub:
            return self._download_missing(names)
        hosts = from_every_rank(socket.gethostname(), host_group())
        for is_my_turn in (hosts.index(hosts[rank()]) == rank(), True):
            with failing_together(group=host_group()):
                self._download_missing(names if is_my_turn else ())

    def _download_missing(self, names: Iterable[str]) -> None:
        def download(name: str) -> None:
            try:
                huggingface_hub.hf_hub_download(self.origin.name, name, revision=self.origin.revision)
            except RepositoryNotFoundError as error:  # as for a gated model
                raise OSError(f"the hub refuses {name} of {self.origin.name}: {error}") from error
            except Exception as error:  # its HTTP library's own are no OSErrors
                raise HubOutageError(f"cannot download {name} of {self.origin}: {error}") from error

        if missing := [name for name in names if not (self.folder / name).is_file()]:
            with ThreadPoolExecutor(_DOWNLOADS_AT_A_TIME) as threads:
                list(threads.map(download, missing))


_resolved: dict[Origin, Snapshot] = {}


def snapshot_of(origin: Origin, *, together: bool = False, latest: bool = False) -> Snapshot:
    """The files of `origin`, at the revision that this process has found for it before, unless `latest` asks afresh.

    With `together` every rank must call it, and rank 0 alone asks the hub.
    """
    if os.path.isabs(origin.name):
        if not os.path.isdir(origin.name):
            raise FileNotFoundError(f"there is no folder {origin.name}")
        return Snapshot(origin, Path(origin.name))
    answer: Snapshot | OSError | None = None
    if not together or rank() == 0:
        is_known = origin in _resolved and (not latest or _COMMIT.fullmatch(origin.revision or ""))
        try:
            answer = _resolved[origin] if is_known else _resolve(origin)
        except OSError as error:
            answer = error
    if isinstance(answer := from_every_rank(answer, host_group())[0] if together else answer, OSError):
        raise answer
    assert answer is not None
    pinned, on_hub = answer.origin, answer.on_hub
    snapshot = Snapshot(pinned, _cache_folder(pinned.name) / "snapshots" / str(pinned.revision), on_hub)
    at_top = [name for name in on_hub if "/" not in name]
    snapshot.download(
        [n for n in at_top if n.endswith(".json") or (is_carried(n) and ".safetensors" not in n)], together
    )
    _resolved[origin] = _resolved[pinned] = snapshot
    return snapshot


def cached_snapshot(origin: Origin) -> Snapshot:
    """What this machine has downloaded of `origin`, with no request to the hub."""
    cache, revision = _cache_folder(origin.name), origin.revision or "main"
    if (ref := cache / "refs" / revision).is_file():
        revision = ref.read_text(encoding="utf-8").strip()
    if not (folder := cache / "snapshots" / revision).is_dir():
        raise FileNotFoundError(f"{origin} is neither a folder nor in the hub's cache, {constants.HF_HUB_CACHE}")
    return Snapshot(Origin(origin.name, revision), folder)


def _resolve(origin: Origin) -> Snapshot:
    if constants.HF_HUB_OFFLINE:
        return cached_snapshot(origin)
    try:
        info = huggingface_hub.HfApi().model_info(origin.name, revision=origin.revision, timeout=_TIMEOUT_SECONDS)
    except (HFValidationError, RepositoryNotFoundError, RevisionNotFoundError) as error:
        raise FileNotFoundError(
            f"{origin} is neither a folder nor a model that the hub shows you. For a private one, run `hf auth login`"
        ) from error
    except Exception as error:  # its HTTP library's own are no OSErrors
        raise HubOutageError(
            f"the hub did not say what {origin} is ({' '.join(str(error).split())}). Try again, or set "
            "HF_HUB_OFFLINE=1 to use what has been downloaded"
        ) from error
    cache, commit = _cache_folder(origin.name), str(info.sha)
    if origin.revision != commit:
        with suppress(OSError):  # the cache may be read-only. Offline loads find the commit by this file
            ref = cache / "refs" / (origin.revision or "main")
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit, encoding="utf-8")
    files = tuple(file.rfilename for file in info.siblings or ())
    return Snapshot(Origin(origin.name, commit), cache / "snapshots" / commit, files)


def _cache_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
