"""Streams the rows of CSV and TSV files, as spreadsheets and scripts write them."""

import csv
import itertools
from collections.abc import Iterator
from typing import Any

from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.reading.columns import find_column, require_column
from moe_layer.train.data.reading.documents import LeftOut
from moe_layer.train.data.reading.input_file import LONGEST_ROW, InputFile
from moe_layer.train.data.reading.values import RepeatedNameError, fields_of

_SEPARATORS = ",\t;|"
_NO_SEPARATOR = "\x1f"  # with one column, a line is one cell: commas are not quoted where the separator is ";"
_LINES_ABOVE_HEADER = 20
_IF_TEXT = ". If the quote is part of the text, set data.format=tsv"


def csv_rows(file: InputFile, config: DataConfig) -> Iterator[tuple[Any, str]]:
    lines = (file.checked(line, number) for number, line in enumerate(file.text(), 1))
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER))
    if not any(line.strip() for line in top):
        return
    above, separator = _find_header(top, file, config.column)
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
    padded = f"{separator} " in top[above]
    for number, line in enumerate(top[:above], 1):
        if line.strip(f" \n{_SEPARATORS}") and not line.startswith("sep="):
            yield LeftOut("Lines above a header"), f"{file.path}, line {number}"
    is_tsv = separator == "\t" or (separator == _NO_SEPARATOR and ".tsv" in file.path.name.lower())
    in_doubt = is_tsv and config.format is None and '"' not in top[above]
    quoting = csv.QUOTE_NONE if config.format == "tsv" else csv.QUOTE_MINIMAL
    read: list[str] = []  # the lines of one row
    source = (read.append(line) or line for line in itertools.chain(top[above:], lines))  # type: ignore[func-returns-value]
    rows = csv.reader(source, delimiter=separator, skipinitialspace=padded, strict=True, quoting=quoting)  # type: ignore[arg-type]
    header: list[str] = []
    while True:
        where = f"{file.path}, line {above + rows.line_num + 1}"
        read.clear()
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise DataError(
                f"{where}: a quoted cell is not closed where it should be ({error}){_IF_TEXT * is_tsv}"
            ) from None
        if cells is None:
            return
        if not header:
            header = cells
            width = max(index for index, name in enumerate(header, 1) if name.strip())
            if header.count(column := require_column(header, config.column, where)) > 1:
                raise DataError(f"{where}: {header.count(column)} columns are named {column!r}; rename all but one")
        elif width > 1 and cells == header:  # joined files repeat it
            yield LeftOut("Repeated headers"), where
        elif any(cell.strip() for cell in cells):
            if in_doubt and _quotes_may_be_text(read, cells, len(header)):
                raise DataError(
                    f"{where}: a cell starts with a quote{_IF_TEXT}; if it encloses the cell, data.format=csv"
                )
            if len(cells) < width or any(cell.strip() for cell in cells[len(header) :]):
                raise DataError(
                    f"{where}: the row has {len(cells)} cells and the header {len(header)}; "
                    f"text that holds {separator!r} or a line break must be in double quotes"
                )
            yield _row_of(header, cells, where), where


def _row_of(header: list[str], cells: list[str], where: str) -> dict[str, str]:
    try:
        return fields_of(list(zip(header, cells, strict=False)))
    except RepeatedNameError as error:
        raise error.at(where) from None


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


def looks_like_a_header(line: str) -> bool:
    splits = (next(csv.reader([line[:10_000]], delimiter=separator), []) for separator in _SEPARATORS)
    return any(len(cells) > 1 and find_column(cells, None) and all(map(_is_a_name, cells)) for cells in splits)


def _is_a_name(cell: str) -> bool:
    return not cell or cell.isidentifier()


def _quotes_may_be_text(lines: list[str], cells: list[str], width: int) -> bool:
    """Spreadsheets quote the cells of a TSV file that need it, and scripts quote none."""
    if len(lines) > 1:
        return width > 1 and all(line.count("\t") == width - 1 for line in lines)  # each is a whole row
    raw = lines[0].rstrip("\n").split("\t")
    return any(f'"{cell}"' in raw and not set(cell) & set(',;"') for cell in cells if cell)
