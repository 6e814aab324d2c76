"""Streams the rows of JSON Lines, of a JSON array, or of indented objects one after another.

The ending of a file's name does not tell which it is, and `json.load` would hold a whole array in memory.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from moe_layer.train.data.config import DataError
from moe_layer.train.data.reading.columns import find_column
from moe_layer.train.data.reading.input_file import LONGEST_ROW, InputFile
from moe_layer.train.data.reading.values import RepeatedNameError, fields_of

_BLOCK = 1 << 16
_CONTENT = re.compile(r"[^\s\ufeff\x1a]")  # joined files have a byte-order mark inside, and DOS ends one with Ctrl-Z
_DECODER = json.JSONDecoder(object_pairs_hook=fields_of)


def json_rows(file: InputFile) -> Iterator[tuple[Any, int]]:
    """Each row, with the line that it starts on."""
    scanner = _Scanner(file)
    while start := scanner.peek():
        line = scanner.line
        if start != "[":
            yield scanner.value(), line
            continue
        elements = scanner.elements()
        for element, element_line in elements:
            if isinstance(element, dict) and (find_column(element, "role") or {"from", "value"} <= element.keys()):
                yield [element, *(message for message, _ in elements)], line  # not rows, but one conversation
            else:
                yield element, element_line


class _Scanner:
    def __init__(self, file: InputFile) -> None:
        self.line = 1
        self._file, self._stream = file, file.text()
        self._buffer, self._at = "", 0

    def peek(self) -> str:
        """Moves to the next character that is not white space, and returns it; "" at the end."""
        while (found := _CONTENT.search(self._buffer, self._at)) is None:
            if not self._read_more():
                return ""
        self._move_to(found.start())
        return found.group()

    def value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                # A row that the buffer cuts off fails in its last few characters, or in a string with no end.
                cut_short = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                if not (cut_short and self._read_more()):
                    raise self._broken(error.msg.removesuffix(" at").removesuffix(" starting")) from None
            except RepeatedNameError as error:
                raise error.at(f"{self._file.path}, line {self.line}") from None
            except RecursionError:
                raise self._broken("Nested too deeply") from None
            else:
                self._move_to(end)
                return value

    def elements(self) -> Iterator[tuple[Any, int]]:
        self._at += 1
        while (start := self.peek()) != "]":
            if not start:
                raise self._broken("The file ends before the array's ']'")
            line = self.line
            yield self.value(), line
            if self.peek() == ",":
                self._at += 1
            elif self.peek() not in ("]", ""):
                raise self._broken("Expecting ',' between rows")
        self._at += 1

    def _move_to(self, index: int) -> None:
        self.line += self._buffer.count("\n", self._at, index)
        self._at = index

    def _read_more(self) -> bool:
        rest = self._buffer[self._at :]
        if len(rest) > LONGEST_ROW and not rest.isspace():
            raise self._broken(f"Longer than {LONGEST_ROW:,} characters")
        size = max(_BLOCK, min(len(rest), LONGEST_ROW - len(rest)))  # a long row doubles the buffer, up to the limit
        more = self._file.checked(self._stream.read(size), self.line + rest.count("\n"))
        self._buffer, self._at = rest + more, 0
        return bool(more)

    def _broken(self, why: str) -> DataError:
        excerpt = self._buffer[self._at : self._at + 60].partition("\n")[0]
        return DataError(f"{self._file.path}, line {self.line}: the row is not valid JSON ({why}): {excerpt!r}")
