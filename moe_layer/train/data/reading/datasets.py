"""Where documents come from: files, a Hugging Face data set, or the standard library. Each is read in shards."""

import os
import sysconfig
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.reading.columns import columns_to_read
from moe_layer.train.data.reading.documents import Document, to_document
from moe_layer.train.data.reading.files import file_states
from moe_layer.train.data.reading.input_file import open_file
from moe_layer.train.data.reading.readers import BATCH_ROWS, read_documents, table_rows

_MOST_FILES_APART = 256  # of more files than this, the small ones share shards
_SMALL_FILE = 1 << 20  # bytes
_FILES_IN_A_SHARD = 64  # on average, where they share one
_ROWS_IN_A_SHARD = 100_000


class Shard(Protocol):
    """A part of the data that is tokenised, and kept in the cache, by itself."""

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int:
        """In bytes, roughly."""

    def identity(self) -> Any:
        """Returns JSON that is quick to make, and changes whenever the documents may have."""

    def read(self) -> Iterator[tuple[Document, int]]:
        """Yields each document, and how much of `size` has been read."""


class Dataset(NamedTuple):
    name: str
    shards: list[Shard]


@dataclass(frozen=True)
class FileShard:
    files: list[Path]
    config: DataConfig

    @property
    def name(self) -> str:
        return f"{self.files[0]}{' and the files after it' if self.files[1:] else ''}"

    @property
    def size(self) -> int:
        return sum(state.size for state in file_states(self.files))

    def identity(self) -> Any:
        config = self.config
        options = config.column, config.ignore_columns, config.document, config.encoding, config.format
        return file_states(self.files), options, config.split

    def read(self) -> Iterator[tuple[Document, int]]:
        done = 0
        for path in self.files:
            with open_file(path, self.config.encoding) as file:
                yield from ((document, done + file.raw.tell()) for document in read_documents(file, self.config))
            done += path.stat().st_size


def file_shards(files: list[Path], config: DataConfig) -> list[Shard]:
    """A file's own name and size say whether it ends a shard, so that a new file changes no shard but its own."""
    groups: list[list[Path]] = [[]]
    for file, state in zip(files, file_states(files), strict=True):
        stands_alone = len(files) <= _MOST_FILES_APART or state.size > _SMALL_FILE
        if stands_alone:
            groups.append([])
        groups[-1].append(file)
        if stands_alone or zlib.crc32(os.fsencode(file)) % _FILES_IN_A_SHARD == 0:
            groups.append([])
    return [FileShard(group, config) for group in groups if group]


@dataclass(frozen=True)
class _HubShard:
    name: str
    table: Any  # the whole `datasets.Dataset`
    rows: range
    config: DataConfig

    @property
    def size(self) -> int:
        return self.table.data.nbytes * len(self.rows) // len(self.table.data)

    def identity(self) -> Any:
        files = file_states([Path(file["filename"]) for file in self.table.cache_files])
        return self.name, files, self.rows.start, self.config.column, self.config.ignore_columns, self.config.split

    def read(self) -> Iterator[tuple[Document, int]]:
        names, size = self.table.column_names, self.size
        table = self.table.select(self.rows).select_columns(columns_to_read(names, self.config, self.name))
        for done, row in enumerate(table_rows(table.with_format("arrow").iter(BATCH_ROWS), names, table.features), 1):
            where = f"{self.name}, row {self.rows.start + done}"
            yield to_document(row, self.config, where), size * done // len(self.rows)


def hub_dataset(config: DataConfig) -> Dataset:
    try:
        import datasets
    except ImportError:
        raise DataError("data.dataset needs the datasets package: run `pip install datasets`") from None
    try:
        table = datasets.load_dataset(config.dataset, config.subset, split=config.split, keep_in_memory=False)
    except Exception as error:  # the hub, the network and each format have their own kinds
        raise DataError(f"data.dataset: cannot load {config.dataset!r}: {one_line(error)}") from error
    name, rows = f"{config.dataset}, split {config.split}", range(len(table))
    parts = (rows[start : start + _ROWS_IN_A_SHARD] for start in rows[::_ROWS_IN_A_SHARD])
    return Dataset(name, [_HubShard(name, table, part, config) for part in parts])


class StandardLibrary:
    """The language reference and the modules' source: real prose and code that every installation has."""

    name = "Python's standard library"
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
        self.size = sum(state.size for state in file_states(self._files))

    def identity(self) -> Any:
        return file_states(self._files)

    def read(self) -> Iterator[tuple[Document, int]]:
        from pydoc_data.topics import topics

        for text in dict.fromkeys(topics[topic] for topic in sorted(topics)):
            yield Document(text.strip(), "pydoc_data.topics"), 0
        for number, path in enumerate(self._files, 1):
            if text := path.read_text(encoding="utf-8", errors="replace").strip():
                yield Document(text, str(path)), self.size * number // len(self._files)
