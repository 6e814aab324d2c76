"""The `data.*` settings, and the error that every fault in a user's data becomes."""

import codecs
import difflib
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

from moe_layer.core.checks import require, require_int, require_one_of

FORMAT_NAMES = ("text", "json", "csv", "tsv", "parquet", "arrow", "tokens")
TOKEN_DTYPES = ("uint8", "uint16", "uint32", "int32", "int64")
ONLY_SOURCE = ""  # the name of the source of a job that has no mix
_SHARED_KEYS = ("tokenizer", "chat_template", "pack", "cache_dir", "mix")  # the sources of a mix cannot differ in these


class DataError(ValueError):
    """The data cannot be used. The message is one line that names the place and the cause."""


class SourceConfig(NamedTuple):
    settings: "DataConfig"
    weight: float


@dataclass(frozen=True)
class DataConfig:
    """With none of `path`, `dataset` and `mix`, the data is the text of Python's standard library."""

    path: Any = None  # a file, a folder or a glob, or a list of them
    dataset: str | None = None  # a Hugging Face data set
    mix: dict[str, Any] = field(default_factory=dict)  # by a source's name: its `weight`, and its own data.* keys
    subset: str | None = None
    split: str = "train"
    column: str | None = None  # holds the text or the messages; None looks for the usual names
    ignore_columns: list[str] = field(default_factory=list)  # that would otherwise be read or refused
    format: str | None = None  # one of FORMAT_NAMES, for all files; None goes by their endings
    document: str = "file"  # what one document of a plain text file is: "file", "paragraph" or "line"
    encoding: str | None = None  # None: UTF-8, UTF-16 or UTF-32, told apart by the first bytes
    token_dtype: str | None = None  # of token files that have no header
    tokenizer: str | None = None  # a hub name, a folder or "bytes"; None: the model's
    chat_template: str | None = None  # a Jinja file, in place of the tokenizer's template
    overlong: str = "truncate"  # or "drop" or "split": a conversation that is longer than a sequence
    pack: bool | None = None  # several documents in a sequence; None: if the model can keep them apart
    eval_path: Any = None  # held-out files, in place of a share of the training data
    eval_fraction: float = 0.02  # 0 holds nothing out
    eval_sequences: int = 256  # at most, of each source
    cache_dir: str | None = None  # None: ~/.cache/moe_layer/data

    def sources(self) -> dict[str, SourceConfig]:
        """Returns the sources in the order of their names. A key that a source does not set is this config's."""
        sources = {}
        for name, given in sorted(self._mixed().items()):
            own = {key: value for key, value in given.items() if key != "weight"}
            sources[name] = SourceConfig(replace(self, mix={}, **own), given.get("weight", 1))
        return sources or {ONLY_SOURCE: SourceConfig(self, 1)}

    def check(self) -> None:
        if self._mixed():
            self._check_mix()
        else:
            self._check_source()

    def _mixed(self) -> dict[str, Any]:
        return {name: given for name, given in self.mix.items() if given is not None}

    def _check_mix(self) -> None:
        for key in ("path", "dataset", "eval_path"):
            if getattr(self, key) is not None:
                raise ValueError(f"with data.mix, each source has its own data.mix.NAME.{key}; set data.{key}=null")
        known = ["weight", *(each.name for each in fields(self) if each.name not in _SHARED_KEYS)]
        for name, given in self._mixed().items():
            is_name = isinstance(name, str) and re.fullmatch(r"[\w-]+", name) is not None
            require(is_name, "the name of a source in data.mix", "letters, digits, _ and -", name)
            require(isinstance(given, Mapping), f"data.mix.{name}", f"settings, such as data.mix.{name}.path", given)
            for key in given:
                if key in _SHARED_KEYS:
                    raise ValueError(f"there is no setting data.mix.{name}.{key}: all sources share data.{key}")
                if key not in known:
                    (closest,) = difflib.get_close_matches(str(key), known, n=1, cutoff=0)
                    raise ValueError(f"there is no setting data.mix.{name}.{key}; did you mean {closest}?")
        for name, (settings, weight) in self.sources().items():
            is_weight = type(weight) in (int, float) and 0 <= weight < math.inf
            require(is_weight, f"data.mix.{name}.weight", "a number, at least 0", weight)
            if settings.path is None and settings.dataset is None:
                raise ValueError(f"data.mix.{name} has no data: set data.mix.{name}.path or data.mix.{name}.dataset")
            with naming_source(name):
                settings._check_source()
        if not any(source.weight for source in self.sources().values()):
            raise ValueError("every source of data.mix has a weight of 0, so there is nothing to train on")

    def _check_source(self) -> None:
        if self.path is not None and self.dataset is not None:
            raise ValueError(f"set data.path or data.dataset, not both: got {self.path!r} and {self.dataset!r}")
        if self.dataset is None and (self.subset is not None or (self.split != "train" and self.path is None)):
            raise ValueError("data.subset and data.split choose a part of data.dataset, which is not set")
        for key in ("path", "eval_path"):
            value = getattr(self, key)
            names = value if isinstance(value, list) and value else [value]
            require(value is None or all(map(_is_text, names)), f"data.{key}", "a name, a list or null", value)
        for key in ("dataset", "subset", "column", "encoding"):
            value = getattr(self, key)
            require(value is None or _is_text(value), f"data.{key}", "a name or null", value)
        require(_is_text(self.split), "data.split", "a name", self.split)
        ignored = self.ignore_columns
        require(isinstance(ignored, list) and all(map(_is_text, ignored)), "data.ignore_columns", "a list", ignored)
        require_one_of("data.format", self.format, (None, *FORMAT_NAMES))
        require_one_of("data.token_dtype", self.token_dtype, (None, *TOKEN_DTYPES))
        require_one_of("data.overlong", self.overlong, ("truncate", "drop", "split"))
        require_one_of("data.document", self.document, ("file", "paragraph", "line"))
        is_fraction = type(self.eval_fraction) in (int, float) and 0 <= self.eval_fraction < 1
        require(is_fraction, "data.eval_fraction", "at least 0 and below 1", self.eval_fraction)
        require_int("data.eval_sequences", self.eval_sequences, 1)
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise ValueError(f"data.encoding must be an encoding such as cp1252, got {self.encoding!r}") from None


@contextmanager
def naming_source(name: str) -> Iterator[None]:
    """Rewrites an error about one source of a mix, so that the keys which it names are that source's own."""
    try:
        yield
    except ValueError as error:
        if name == ONLY_SOURCE:
            raise
        own = "|".join(each.name for each in fields(DataConfig) if each.name not in _SHARED_KEYS)
        raise DataError(re.sub(rf"(?<![\w/.-])data\.({own})\b", rf"data.mix.{name}.\1", str(error))) from error


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value != ""
