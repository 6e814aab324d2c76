"""Where documents come from: files, a Hugging Face data set, or the standard library."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.documents import Document, columns_to_read, to_document
from moe_layer.train.data.files import find_files, format_of
from moe_layer.train.data.input_file import open_file
from moe_layer.train.data.readers import read_documents
from moe_layer.train.data.values import without_null_keys


class Source(Protocol):
    name: str
    size: int  # in any unit
    is_plain_text: bool

    def identity(self) -> Any:
        """JSON that is quick to make, and changes whenever the documents may have."""

    def read(self) -> Iterator[tuple[Document, int]]:
        """Each document, and how much of `size` has been read."""


def training_source(config: DataConfig) -> Source:
    if config.path is not None:
        return Files(config.path, config, "data.path")
    return StandardLibrary() if config.dataset is None else HubDataset(config)


class Files:
    def __init__(self, patterns: str | list[str], config: DataConfig, key: str) -> None:
        self._config, patterns = config, [patterns] if isinstance(patterns, str) else patterns
        found = [find_files(pattern, key, config.split if key == "data.path" else None) for pattern in patterns]
        self.files = list(dict.fromkeys(file for files, _ in found for file in files))
        others = sorted({file for _, passed_over in found for file in passed_over} - set(self.files))
        self.name = ", ".join(patterns)
        if self.files != [Path(pattern).expanduser() for pattern in patterns]:
            passed_over = f"; {len(others):,} passed over, such as {others[0].name}" if others else ""
            self.name += f" ({len(self.files):,} file{'s' * (len(self.files) > 1)}{passed_over})"
        self.is_plain_text = all(format_of(file) == "text" for file in self.files)
        self.size = sum(size for _, size, *_ in _states(self.files))

    def shared_with(self, other: "Files") -> Path | None:
        theirs = {file.resolve() for file in other.files}
        return next((file for file in self.files if file.resolve() in theirs), None)

    def identity(self) -> Any:
        config = self._config
        return [_states(self.files), config.column, config.document, config.encoding, *filter(None, [config.format])]

    def read(self) -> Iterator[tuple[Document, int]]:
        done = 0
        for path in self.files:
            with open_file(path, self._config.encoding) as file:
                yield from ((document, done + file.raw.tell()) for document in read_documents(file, self._config))
            done += path.stat().st_size


class HubDataset:
    is_plain_text = False

    def __init__(self, config: DataConfig) -> None:
        self.name, self._column = f"{config.dataset}, split {config.split}", config.column
        try:
            import datasets
        except ImportError:
            raise DataError("data.dataset needs the datasets package: run `pip install datasets`") from None
        try:
            table = datasets.load_dataset(config.dataset, config.subset, split=config.split, keep_in_memory=False)
        except Exception as error:  # the hub, the network and each format have their own kinds
            raise DataError(f"data.dataset: cannot load {config.dataset!r}: {one_line(error)}") from error
        self._table = table.select_columns(columns_to_read(table.column_names, config.column, self.name))
        self._files = [Path(file["filename"]) for file in table.cache_files]
        self.size = len(table)

    def identity(self) -> Any:
        return [self.name, _states(self._files), self._column]

    def read(self) -> Iterator[tuple[Document, int]]:
        for number, row in enumerate(self._table, 1):
            yield to_document(without_null_keys(row), self._column, f"{self.name}, row {number}"), number


class StandardLibrary:
    """The language reference and the modules' source: real prose and code that every installation has."""

    name, is_plain_text = "Python's standard library", True
    # Tests, generated tables, and what only some installations have.
    _LEFT_OUT = ("test", "site-", "dist-", "config-", "_sysconfig", "sitecustomize", "__", "encodings", "pydoc_data")
    _OPTIONAL = ("idlelib", "tkinter", "turtle", "lib2to3", "distutils", "ensurepip", "venv")

    def __init__(self) -> None:
        self._files = []
        for parent, folders, names in os.walk(sysconfig.get_path("stdlib")):
            folders[:] = sorted(name for name in folders if not name.startswith(self._LEFT_OUT + self._OPTIONAL))
            self._files += [
                Path(parent, name)
                for name in sorted(names)
                if name.endswith(".py") and (name == "__init__.py" or not name.startswith(self._LEFT_OUT))
            ]
        self.size = len(self._files)

    def identity(self) -> Any:
        return _states(self._files)

    def read(self) -> Iterator[tuple[Document, int]]:
        from pydoc_data.topics import topics

        for text in dict.fromkeys(topics[topic] for topic in sorted(topics)):
            yield Document(text.strip(), "pydoc_data.topics"), 0
        for number, path in enumerate(self._files, 1):
            if text := path.read_text(encoding="utf-8", errors="replace").strip():
                yield Document(text, str(path)), number


def _states(files: list[Path]) -> list[tuple[str, int, int, int]]:
    """The change time notices an edit that kept the size and put the modification time back, as `cp -p` does."""
    try:
        stats = [file.stat() for file in files]
    except OSError as error:
        raise DataError(f"{error.filename}: cannot be read: {error.strerror}") from None
    return [(str(f.absolute()), s.st_size, s.st_mtime_ns, s.st_ctime_ns) for f, s in zip(files, stats, strict=True)]
