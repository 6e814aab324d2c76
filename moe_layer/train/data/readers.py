"""One streaming reader for each format. Each knows the line that a row came from."""

import csv
import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.documents import Document, columns_to_read, find_column, require_column, to_document
from moe_layer.train.data.files import format_of
from moe_layer.train.data.input_file import InputFile
from moe_layer.train.data.json_rows import json_rows

Rows = Iterator[tuple[Any, str]]  # a row, and where it is

LONGEST_TEXT = 1 << 18  # characters; a longer text file becomes several documents, so that memory stays flat
_LONGEST_CELL = 1 << 26
_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # with one column, a line is one cell: commas are not quoted where the separator is ";"
_LINES_ABOVE_HEADER = 20


def read_documents(file: InputFile, config: DataConfig) -> Iterator[Document]:
    """A file with an unknown ending is plain text."""
    reader = {"text": _text, "json": _json, "csv": _csv, "parquet": _parquet}[format_of(file.path) or "text"]
    rows = reader(file, config)
    for row, where in itertools.chain([next(rows, ("", str(file.path)))], rows):  # an empty file counts as an empty row
        yield to_document(row, config.column, where)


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
            yield from ((inner, f"{where}, row {number}") for number, inner in enumerate(wrapped, 1))


def _wrapped_rows(row: object, column: str | None) -> list[Any] | None:
    """The rows of `{"version": 1, "data": [rows]}`."""
    if not isinstance(row, dict) or find_column(row, column):
        return None
    tables = [
        value
        for value in row.values()
        if isinstance(value, list) and value and isinstance(value[0], dict)
        if find_column(value[0], column) and not find_column(value[0], "role")
    ]
    return tables[0] if len(tables) == 1 else None


def _csv(file: InputFile, config: DataConfig) -> Rows:
    lines = (file.checked(line, number) for number, line in enumerate(file.text(), 1))
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in top):
        return
    above, separator = _find_header(top, file, config.column)
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    padded = f"{separator} " in top[above]
    rows = csv.reader(itertools.chain(top[above:], lines), delimiter=separator, skipinitialspace=padded, strict=True)
    header: list[str] = []
    while True:
        where = f"{file.path}, line {above + rows.line_num + 1}"
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise DataError(f"{where}: a quoted cell is not closed where it should be ({error})") from None
        if cells is None:
            return
        if not header:
            header = cells
            width = max(index for index, name in enumerate(header, 1) if name.strip())
            if header.count(column := require_column(header, config.column, where)) > 1:
                raise DataError(f"{where}: {header.count(column)} columns are named {column!r}; rename all but one")
        elif any(cell.strip() for cell in cells) and (width == 1 or cells != header):  # joined files repeat it
            if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                raise DataError(
                    f"{where}: the row has {len(cells)} cells and the header {len(header)}; "
                    f"text that holds {separator!r} or a line break must be in double quotes"
                )
            yield dict(zip(header, cells, strict=False)), where


def _find_header(top: list[str], file: InputFile, column: str | None) -> tuple[int, str]:
    """How many lines (a title, Excel's `sep=;`) stand above the header, and the separator that reveals the column."""
    separators = "\t" + _SEPARATORS if ".tsv" in file.path.name.lower() else _SEPARATORS

    def split(line: str) -> tuple[list[str], str]:
        splits = [(next(csv.reader([line], delimiter=s, skipinitialspace=True), []), s) for s in separators]
        return max(splits, key=lambda split: (find_column(split[0], column) is not None, len(split[0])))

    headers = [split(line[:10_000]) for line in top]
    above: list[list[str]] = []
    for cells, separator in headers:
        filled = [cell for cell in cells if cell.strip()]
        # A line as wide as this one is the real header, and this one a row that happens to say "text".
        if find_column(cells, column) and (len(filled) == 1 or all(len(other) < len(filled) for other in above)):
            return len(above), separator if len(cells) > 1 else _NO_SEPARATOR
        above.append(filled)
    index = next((index for index, cells in enumerate(above) if len(cells) > 1), None)
    if index is None:
        index = next((index for index, cells in enumerate(above) if cells), 0)
    require_column(headers[index][0], column, f"{file.path}, line {index + 1}")
    return index, headers[index][1]


def _parquet(file: InputFile, config: DataConfig) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as stack:
        content = file.content
        if content is not file.raw:  # Parquet is read from its end
            content = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file.content, content)
        try:
            table = pyarrow.parquet.ParquetFile(content, buffer_size=1 << 20, pre_buffer=False)
            columns = columns_to_read(table.schema_arrow.names, config.column, str(file.path))
            batches = table.iter_batches(256, columns=columns, use_threads=False)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield row, f"{file.path}, row {number}"
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise DataError(f"{file.path}: cannot be read as Parquet: {one_line(error)}") from None
