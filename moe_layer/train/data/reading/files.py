"""Finds a user's files."""

import glob
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.notes import counted
from moe_layer.train.data.reading.splits import TRAIN, of_other_splits

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".bin", ".npy"), "tokens"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
# A run's folder and the token cache may lie beside the data.
_FILES_OF_A_RUN = {"versions.json", ".lock"}
_CACHE_ENTRY = re.compile(r"v\d+-[0-9a-f]{24}.*")
_MOST_EXAMPLES = 6
_ABOUT_THE_DATA = re.compile(r"(readme|license|licence)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE)


class FileState(NamedTuple):
    path: str
    size: int
    modified: int
    changed: int  # notices an edit that kept the size and put the modification time back, as `cp -p` does


class Files(NamedTuple):
    paths: list[Path]  # in an order that is the same on every machine
    name: str  # as the line about the data has it, with what was passed over
    hold_tokens: bool


class _Found(NamedTuple):
    files: set[Path]
    not_data: set[Path]
    other_splits: set[Path]


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get(Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix)


def file_states(files: list[Path]) -> list[FileState]:
    try:
        stats = {file: file.stat() for file in files}
    except OSError as error:
        raise DataError(f"{error.filename}: cannot be read: {error.strerror}") from None
    return [FileState(str(file.absolute()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items()]


def find_files(config: DataConfig, *, held_out: bool = False) -> Files:
    """Returns the files of `data.path`, or those of `data.eval_path`."""
    key, given = ("data.eval_path", config.eval_path) if held_out else ("data.path", config.path)
    patterns = [given] if isinstance(given, str) else given
    found = [_find(pattern, key, None if held_out else config.split) for pattern in patterns]
    for one, other in itertools.combinations([{file.resolve() for file in each.files} for each in found], 2):
        if twice := one & other:
            raise DataError(f"{key} names {min(twice)} more than once. To draw from it more often, use data.mix")
    paths = [file for each in found for file in sorted(each.files)]
    of_tokens = [file for file in paths if (config.format or format_of(file)) == "tokens"]
    if 0 < len(of_tokens) < len(paths):
        raise DataError(f"{key} has token files, such as {of_tokens[0]}, and others; make them two sources of data.mix")

    remarks = [counted(len(paths), "file")]
    if other_splits := set().union(*(each.other_splits for each in found)).difference(paths):
        remarks.append(f"{len(other_splits):,} of other splits left out, such as {min(other_splits)}")
    if not_data := set().union(*(each.not_data for each in found)).difference(paths):
        examples = {file.suffix: file.name for file in sorted(not_data, reverse=True)}  # the first of each ending
        remarks.append(
            f"{len(not_data):,} passed over, such as {', '.join(sorted(examples.values())[:_MOST_EXAMPLES])}"
        )
    is_plain = paths == [Path(pattern).expanduser() for pattern in patterns]
    return Files(paths, ", ".join(patterns) + ("" if is_plain else f" ({'; '.join(remarks)})"), bool(of_tokens))


def _find(pattern: str, key: str, split: str | None) -> _Found:
    path = Path(pattern).expanduser()
    if path.exists():
        root, matches = path if path.is_dir() else path.parent, [path]
    elif (index := Path(f"{path}.idx")).exists():  # Megatron names its two files by their common prefix
        root, matches = path.parent, [index]
    else:
        root = Path(*itertools.takewhile(lambda part: glob.escape(part) == part, path.parts))
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise DataError(f"{key}: nothing is at {path.absolute()} (for a Hugging Face data set, use data.dataset)")

    files: set[Path] = set()
    walked: set[Path] = set()
    for match in matches:
        if match.is_dir():
            walked |= (in_folder := set(_walk(_chosen_split(match, key, split))))
            files |= _data_among(in_folder)
        elif match.is_file():
            files.add(match.with_suffix(".bin") if match.suffix == ".idx" else match)
        else:
            raise DataError(f"{key}: {match} is a pipe, a device or a broken link; save the data to a file")
    if not files:
        raise DataError(
            f"{key}: {path} holds no {', '.join(FORMATS)} file; name other text files with a glob, such as '**/*.py'"
        )

    other_splits: set[Path] = set()
    if not any((match / "dataset_dict.json").is_file() for match in matches):
        known = {file for file in files if format_of(file)}  # source code has its own train.py and test.py
        other_splits = of_other_splits(known, {file for file in known if format_of(file) == "text"}, root, split)
        if split not in (None, TRAIN) and other_splits == known:
            raise DataError(
                f"no file at {path} is named for the split {split!r}. Otherwise data.split chooses a part of a saved "
                "data set, or of data.dataset, which is not set"
            )
    indexes = {file.with_suffix(".idx") for file in files if format_of(file) == "tokens"}
    return _Found(files - other_splits, walked - files - indexes, other_splits)


def _data_among(files: set[Path]) -> set[Path]:
    """Chooses the files of a folder that hold data. Beside text or rows, a .bin or .npy file is taken to be none."""
    saved = {file.parent: names for file in files if (names := _saved_files(file)) is not None}
    data = {file for file in files if file.parent not in saved and format_of(file)}
    data = {file for file in data if not _ABOUT_THE_DATA.fullmatch(file.name)}
    data |= {folder / name for folder, names in saved.items() for name in names}  # a missing one is an error later
    return {file for file in data if format_of(file) != "tokens"} or data


def _chosen_split(folder: Path, key: str, split: str | None) -> Path:
    """Returns the split's folder if `DatasetDict.save_to_disk` wrote `folder`, and otherwise `folder`."""
    if not (folder / "dataset_dict.json").is_file():
        return folder
    if split is None or not (folder / split).is_dir():
        splits = ", ".join(sorted(path.name for path in folder.iterdir() if path.is_dir()))
        raise DataError(f"{key}: {folder} has the splits {splits}; name the folder of one")
    return folder / split


def _saved_files(file: Path) -> list[str] | None:
    """Returns the files that `save_to_disk` lists in its state. Beside them lie the caches of later operations."""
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
        if parent != str(folder) and set(names) >= _FILES_OF_A_RUN:
            folders.clear()
            continue
        if "dataset_dict.json" in names:
            raise DataError(f"{parent} is a saved data set with several splits; name it, or one of them, by itself")
        folders[:] = sorted(filter(_is_the_users, folders))
        yield from (Path(parent, name) for name in filter(_is_the_users, names))


def _is_the_users(name: str) -> bool:
    return not name.startswith((".", "~$", "__MACOSX")) and not _CACHE_ENTRY.fullmatch(name)
