"""Finds a user's files."""

import glob
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from moe_layer.train.data.checked import FACTS
from moe_layer.train.data.config import DataError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_OUR_OWN = ({"versions.json", ".lock"}, {FACTS, "tokens.bin"})  # a run's folder and a token cache, beside the data
_ABOUT_THE_DATA = re.compile(r"(readme|license|licence)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE)


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get(Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix)


def find_files(pattern: str, key: str, split: str | None = None) -> tuple[list[Path], list[Path]]:
    """The files to read, in an order that is the same on every machine, and those of a folder that are passed over."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise DataError(f"{key}: nothing is at {path.absolute()} (for a Hugging Face data set, use data.dataset)")
    if split not in (None, "train") and not any((match / "dataset_dict.json").is_file() for match in matches):
        raise DataError(f"data.split chooses a part of a saved data set, or of data.dataset, which is not set: {path}")
    files: set[Path] = set()
    others: set[Path] = set()
    for match in matches:
        if match.is_dir():
            found = list(_walk(_chosen_split(match, key, split)))
            saved = {file.parent: names for file in found if (names := _saved_files(file)) is not None}
            for file in found:
                is_data = format_of(file) and not _ABOUT_THE_DATA.fullmatch(file.name)
                (files if (file.name in saved[file.parent] if file.parent in saved else is_data) else others).add(file)
            files.update(
                folder / name for folder, names in saved.items() for name in names
            )  # a missing one is an error
        elif match.is_file():
            files.add(match)
        else:
            raise DataError(f"{key}: {match} is a pipe, a device or a broken link; save the data to a file")
    if not files:
        raise DataError(
            f"{key}: {path} holds no {', '.join(FORMATS)} file; name other text files with a glob, such as '**/*.py'"
        )
    return sorted(files), sorted(others - files)


def _chosen_split(folder: Path, key: str, split: str | None) -> Path:
    """Of what `DatasetDict.save_to_disk` wrote."""
    if not (folder / "dataset_dict.json").is_file():
        return folder
    if split is None or not (folder / split).is_dir():
        splits = ", ".join(sorted(path.name for path in folder.iterdir() if path.is_dir()))
        raise DataError(f"{key}: {folder} has the splits {splits}; name the folder of one")
    return folder / split


def _saved_files(file: Path) -> list[str] | None:
    """Those that the state of `save_to_disk` lists. Beside them lie the caches of whatever was later done to it."""
    if file.name != "state.json" or not file.with_name("dataset_info.json").is_file():
        return None
    try:
        return [entry["filename"] for entry in json.loads(file.read_bytes())["_data_files"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise DataError(f"{file}: cannot be read as the state of a saved data set: {error!r}") from None


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: cannot be read: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        if parent != str(folder) and any(marks <= set(names) for marks in _OUR_OWN):
            folders.clear()
            continue
        if "dataset_dict.json" in names:
            raise DataError(f"{parent} is a saved data set with several splits; name it, or one of them, by itself")
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))
