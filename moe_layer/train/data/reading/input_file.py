"""Opens a file whatever its compression, encoding and line endings."""

import io
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from moe_layer.train.console import one_line
from moe_layer.train.data.config import DataError

LONGEST_ROW = 1 << 25  # characters. A row is held whole
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")  # NUL, and what "surrogateescape" makes of a byte that does not decode


@dataclass
class InputFile:
    path: Path
    raw: IO[bytes]  # as it is on the disk
    content: Any  # decompressed
    encoding: str | None

    def text(self) -> IO[str]:
        """Decoded, with every line ending as a line feed. Pass what is read from it through `checked`."""
        unicode = json.detect_encoding(self.content.peek(4))
        self.encoding = self.encoding if self.encoding and unicode == "utf-8" else unicode
        # A strict decoder runs ahead of its reader, and so could not name the line of a fault.
        self._text = io.TextIOWrapper(self.content, self.encoding, errors="surrogateescape")
        return self._text

    def checked(self, text: str, line: int) -> str:
        """`text`, which starts on `line`, unless it shows that the file is not what it was taken for."""
        if line == 1 and text.startswith("version https://git-lfs"):
            raise DataError(f"{self.path}: is a Git LFS pointer, not the data; run `git lfs pull`")
        if found := _NOT_TEXT.search(text):
            line += text.count("\n", 0, found.start())
            fault = "holds a NUL character" if found[0] == "\0" else f"is not {self.encoding} text"
            raise DataError(
                f"{self.path}, line {line}: {fault}; name its encoding, as in data.encoding=cp1252, or save it as "
                "plain UTF-8 (zip, Office and PDF files are not read)"
            )
        return text


@contextmanager
def open_file(path: Path, encoding: str | None) -> Iterator[InputFile]:
    from xopen import xopen

    try:
        # Given no name, xopen goes by the content. Browsers unpack a download and leave its ending.
        with open(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0) as content:
            yield InputFile(path, raw, content, encoding)
    except DataError:
        raise
    except Exception as error:  # each decompressor has its own kinds
        raise DataError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or one_line(error)}") from error
