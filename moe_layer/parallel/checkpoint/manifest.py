"""The small files of a checkpoint: its manifest, and the checksums of everything but its shards."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

FORMAT = 3  # 1 had no checksums file and no stamp on its shards. 2 differs only in what a run's manifest holds
MANIFEST = "checkpoint.json"
CHECKSUMS = "SHA256SUMS"  # of every file but the shards, whose tensors carry their own
SHARD_SUFFIX = ".distcp"
WEIGHTS = "model."  # followed by the model's own state_dict key


class DamagedCheckpointError(ValueError):
    """A checkpoint's files are not what was saved."""

    def __init__(self, folder: Path | str, reason: str | None = None) -> None:
        super().__init__(folder if reason is None else f"the checkpoint {folder} is damaged: {reason}")


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        version = int(manifest["format"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpointError(folder, f"{MANIFEST} cannot be read ({error})") from error
    if version > FORMAT:
        raise ValueError(f"{folder} has format {version} and this moe_layer reads up to {FORMAT}: upgrade moe_layer")
    return manifest


def write_checksums(folder: Path) -> None:
    """Lists every file but the shards, in the format of `sha256sum`."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != SHARD_SUFFIX)
    names = {path.relative_to(folder).as_posix() for path in files} - {CHECKSUMS}
    # The manifest comes last, so that a list that was cut short is one without it.
    lines = (f"{sha256(folder / name)}  {name}\n" for name in (*sorted(names - {MANIFEST}), MANIFEST))
    (folder / CHECKSUMS).write_text("".join(lines), encoding="utf-8")


def check_checksums(folder: Path) -> None:
    try:
        lines = (folder / CHECKSUMS).read_text(encoding="utf-8").splitlines()
        digests = {name: digest for digest, name in (line.split(maxsplit=1) for line in lines)}
    except (OSError, ValueError) as error:
        raise DamagedCheckpointError(folder, f"{CHECKSUMS} cannot be read ({error})") from error
    if MANIFEST not in digests:
        raise DamagedCheckpointError(folder, f"{CHECKSUMS} is cut short")
    check_files(folder, digests)


def check_files(folder: Path, digests: Mapping[str, str]) -> None:
    """Raises unless each named file of `folder` has its SHA-256."""
    for name, digest in digests.items():
        if not (folder / name).is_file():
            raise DamagedCheckpointError(folder, f"its {name} is missing")
        if sha256(folder / name) != digest:
            raise DamagedCheckpointError(folder, f"{name} differs from its checksum")


def sha256(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
