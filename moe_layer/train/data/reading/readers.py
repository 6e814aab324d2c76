"""One streaming reader for each format. Each knows the line that a row came from."""

import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.reading.columns import MEDIA, columns_to_read, find_column
from moe_layer.train.data.reading.csv_rows import csv_rows, looks_like_a_header
from moe_layer.train.data.reading.documents import Document, LeftOut, to_document
from moe_layer.train.data.reading.files import format_of
from moe_layer.train.data.reading.input_file import InputFile
from moe_layer.train.data.reading.json_rows import json_rows
from moe_layer.train.data.reading.values import plain_name, without_null_keys

Rows = Iterator[tuple[Any, str]]  # a row, and where it is

BATCH_ROWS = 256
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)*\{\s*"[^"]*"\s*:')
LONGEST_TEXT = 1 << 18  # characters; a longer text file becomes several documents, so that memory stays flat


def read_documents(file: InputFile, config: DataConfig) -> Iterator[Document]:
    readers = {"text": _text, "json": _json, "csv": csv_rows, "tsv": csv_rows, "parquet": _parquet, "arrow": _arrow}
    reader = readers.get(config.format or format_of(file.path) or "", _of_unknown_ending)
    rows = reader(file, config)
    for row, where in itertools.chain([next(rows, ("", str(file.path)))], rows):  # an empty file counts as an empty row
        document = to_document(row, config, where)
        yield document._replace(divisible=True) if reader in (_text, _of_unknown_ending) else document


def _of_unknown_ending(file: InputFile, config: DataConfig) -> Rows:
    """Reads plain text, such as source code, and refuses a file that starts as rows do."""
    rows = _text(file, config)
    for text, where in itertools.islice(rows, 1):
        kind = (
            "json" if _STARTS_AS_JSON.match(text) else "csv" if looks_like_a_header(text.partition("\n")[0]) else None
        )
        if kind is not None:
            raise DataError(
                f"{where}: looks like {kind.upper()} rows, but the file's ending does not say so. Rename it, or set "
                f"data.format={kind} or data.format=text"
            )
        yield text, where
    yield from rows


def _text(file: InputFile, config: DataConfig) -> Rows:
    stream = file.text()
    lines: list[str] = []
    number, first, size = 1, 1, 0
    while True:
        line = file.checked(stream.readline(LONGEST_TEXT), number).removeprefix("\ufeff")
        number += line.endswith("\n")
        blank = not line.strip()
        if lines or not blank:
            lines.append(line)
            size += len(line)
        else:
            first = number
        at_paragraph = blank and (config.document == "paragraph" or size >= LONGEST_TEXT // 2)
        if lines and (not line or at_paragraph or config.document == "line" or size >= LONGEST_TEXT):
            yield "".join(lines).rstrip(), f"{file.path}, line {first}"
            lines, first, size = [], number, 0
        if not line:
            return


def _json(file: InputFile, config: DataConfig) -> Rows:
    for row, line in json_rows(file):
        where = f"{file.path}, line {line}"
        if (wrapped := _wrapped_rows(row, config.column)) is None:
            yield row, where
        else:
            yield from (
                (LeftOut(f"The key {key!r:.40} beside the rows"), where) for key in row if row[key] is not wrapped
            )
            yield from ((inner, f"{where}, row {number}") for number, inner in enumerate(wrapped, 1))


def _wrapped_rows(row: object, column: str | None) -> list[Any] | None:
    """Returns the rows of `{"version": 1, "data": [rows]}`."""
    if not isinstance(row, dict) or find_column(row, column):
        return None
    tables = [
        value
        for value in row.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
        if find_column(value[0], column) and not find_column(value[0], "role")
    ]
    return tables[0] if len(tables) == 1 else None


def _parquet(file: InputFile, config: DataConfig) -> Rows:
    import pyarrow.parquet

    with _as_table(file, "Parquet") as content:
        table = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
        columns = columns_to_read(names := table.schema_arrow.names, config, str(file.path))
        yield from _numbered(
            table_rows(table.iter_batches(BATCH_ROWS, columns=columns, use_threads=False), names), file
        )


def _arrow(file: InputFile, config: DataConfig) -> Rows:
    """Reads batch by batch. `datasets` would map the file, whose pages then count as this process's memory."""
    import pyarrow.ipc

    is_stream = not file.content.peek(6).startswith(b"ARROW1")
    with _as_table(file, "Arrow") as content:
        table = pyarrow.ipc.open_stream(content) if is_stream else pyarrow.ipc.open_file(content)
        columns = columns_to_read(names := table.schema.names, config, str(file.path))
        batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
        yield from _numbered(table_rows((batch.select(columns) for batch in batches), names), file)


@contextmanager
def _as_table(file: InputFile, format: str) -> Iterator[Any]:
    """Yields the content decompressed and seekable, since a table may be read from its end."""
    import pyarrow

    with ExitStack() as stack:
        content = file.content
        if content is not file.raw:
            content = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file.content, content)
            content.seek(0)
        try:
            yield content
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise DataError(f"{file.path}: cannot be read as {format}: {one_line(error)}") from None


def _numbered(rows: Iterator[dict[str, Any]], file: InputFile) -> Rows:
    return ((row, f"{file.path}, row {number}") for number, row in enumerate(rows, 1))


def table_rows(batches: Iterator[Any], columns: list[str], features: Any = None) -> Iterator[dict[str, Any]]:
    """Yields the rows of Arrow's batches. A column of the table that they lack is filled with `...`, to be named.

    `datasets` decodes its own types, such as the JSON text in which it stores objects of differing keys.
    """
    from datasets import Features

    blank, media = dict.fromkeys(columns, ...), [name for name in columns if plain_name(name) in MEDIA]
    for batch in batches:
        features = features or Features.from_arrow_schema(batch.schema)
        for start in range(0, len(batch), BATCH_ROWS):
            for row in batch.slice(start, BATCH_ROWS).to_pylist():
                undecoded = {name: row.pop(name) for name in media}
                yield blank | undecoded | without_null_keys(features.decode_example(row))
