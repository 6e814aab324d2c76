"""Tells a data set's training files from its validation and test files, by their names."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

TRAIN = "train"
_SPLITS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
_ALONE = r"(?<![^\W\d_])({})(?![^\W\d_])"  # with no letter on either side
_WORD = re.compile(_ALONE.format("|".join(_SPLITS)))


class _Mark(NamedTuple):
    split: str
    before: str  # the path up to the split's word


def is_training(split: str) -> bool:
    return _SPLITS.get(split) == TRAIN


def is_held_out(split: str) -> bool:
    return _SPLITS.get(split, TRAIN) != TRAIN


def of_other_splits(files: Collection[Path], prose: Collection[Path], root: Path, split: str | None) -> set[Path]:
    """Returns the files below `root` that are not of `split`. None asks for held-out files, of any split but training.

    `prose` are those that hold plain text, where a name such as `how to test.md` means nothing. They are of a split
    only beside a counterpart, as `wiki.test.txt` is beside `wiki.train.txt`.
    """
    marks = {file: mark for file in files if (mark := _mark(file.relative_to(root)))}
    if split is not None and split not in _SPLITS:  # a name of the data set's own, such as train_sft
        word = re.compile(_ALONE.format(re.escape(split)))
        return {file for file in files if not word.search(str(file.relative_to(root)))}
    if split is not None and _SPLITS[split] != TRAIN:
        return {file for file in files if file not in marks or marks[file].split != _SPLITS[split]}
    unwanted = {file: mark for file, mark in marks.items() if (mark.split == TRAIN) == (split is None)}
    counterparts = {mark.before for file, mark in marks.items() if file not in unwanted}
    others = {file for file, mark in unwanted.items() if file not in prose or mark.before in counterparts}
    return set() if len(others) == len(files) else others  # a folder of one split was named on purpose


def _mark(path: Path) -> _Mark | None:
    """The innermost name that has a split's word decides."""
    for each in (path, *path.parents):
        if words := list(_WORD.finditer(name := each.name.lower())):
            word = next((word for word in words if _SPLITS[word[0]] == TRAIN), words[0])
            return _Mark(_SPLITS[word[0]], f"{each.parent}/{name[: word.start()]}")
    return None
