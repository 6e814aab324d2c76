"""Finds a user's files."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from moe_layer.train.data.config import DataError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_ABOUT_THE_DATA = re.compile(r"(readme|license|licence)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE)


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get(Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix)


def find_files(pattern: str, key: str) -> tuple[list[Path], list[Path]]:
    """The files to read, in an order that is the same on every machine, and those of a folder that are passed over."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise DataError(f"{key}: nothing is at {path.absolute()} (for a Hugging Face data set, use data.dataset)")
    files: set[Path] = set()
    others: set[Path] = set()
    for match in matches:
        if match.is_dir():
            for file in _walk(match):
                (files if format_of(file) and not _ABOUT_THE_DATA.fullmatch(file.name) else others).add(file)
        elif match.is_file():
            files.add(match)
        else:
            raise DataError(f"{key}: {match} is a pipe, a device or a broken link; save the data to a file")
    if not files:
        raise DataError(
            f"{key}: {path} holds no {', '.join(FORMATS)} file; name other text files with a glob, such as '**/*.py'"
        )
    return sorted(files), sorted(others - files)


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: cannot be read: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))
