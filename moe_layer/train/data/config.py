"""The `data.*` settings, and the error that every fault in a user's data becomes."""

import codecs
from dataclasses import dataclass
from typing import Any

from moe_layer.core.checks import require, require_int, require_one_of

FORMAT_NAMES = ("text", "json", "csv", "tsv", "parquet", "arrow")


class DataError(ValueError):
    """The data cannot be used. The message is one line that names the place and the cause."""


@dataclass
class DataConfig:
    """With neither `path` nor `dataset`, the data is the text of Python's standard library."""

    path: Any = None  # a file, a folder or a glob, or a list of them
    dataset: str | None = None  # a Hugging Face data set
    subset: str | None = None
    split: str = "train"
    column: str | None = None  # holds the text or the messages; None looks for the usual names
    format: str | None = None  # one of FORMAT_NAMES, for all files; None goes by their endings
    document: str = "file"  # what one document of a plain text file is: "file", "paragraph" or "line"
    encoding: str | None = None  # None: UTF-8, UTF-16 or UTF-32, told apart by the first bytes
    tokenizer: str | None = None  # a hub name, a folder or "bytes"; None: the model's
    chat_template: str | None = None  # a Jinja file, in place of the tokenizer's template
    overlong: str = "split"  # or "truncate" or "drop": a conversation that is longer than a row
    pack: bool | None = None  # several documents in a row; None: if the model can keep them apart
    eval_path: Any = None  # held-out files, in place of a share of the training data
    eval_fraction: float = 0.02  # 0 holds nothing out
    eval_sequences: int = 256  # at most
    cache_dir: str | None = None  # None: ~/.cache/moe_layer/data

    def check(self) -> None:
        if self.path is not None and self.dataset is not None:
            raise ValueError(f"set data.path or data.dataset, not both: got {self.path!r} and {self.dataset!r}")
        if self.dataset is None and (self.subset is not None or (self.split != "train" and self.path is None)):
            raise ValueError("data.subset and data.split choose a part of data.dataset, which is not set")
        for name in ("path", "eval_path", "dataset"):
            value = getattr(self, name)
            names = value if isinstance(value, list) and value else [value]
            is_valid = value is None or all(isinstance(each, str) and each for each in names)
            require(
                is_valid, f"data.{name}", "a name or null" if name == "dataset" else "a name, a list or null", value
            )
        require_one_of("data.format", self.format, (None, *FORMAT_NAMES))
        require_one_of("data.overlong", self.overlong, ("split", "truncate", "drop"))
        require_one_of("data.document", self.document, ("file", "paragraph", "line"))
        require(0 <= self.eval_fraction < 1, "data.eval_fraction", "at least 0 and below 1", self.eval_fraction)
        require_int("data.eval_sequences", self.eval_sequences, 1)
        if self.encoding is not None:
            try:
                codecs.lookup(self.encoding)
            except LookupError:
                raise ValueError(f"data.encoding must be an encoding such as cp1252, got {self.encoding!r}") from None
