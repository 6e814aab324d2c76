"""Finds a user's files, and opens them whatever their compression, encoding and line endings."""

import bz2
import codecs
import glob
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from moe_layer.train.data.config import DataError

FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
_ARCHIVE_MAGIC = (b"PK\x03\x04", b"%PDF-")
_BYTE_ORDER_MARKS = (  # UTF-32's begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_ABOUT_THE_DATA = re.compile(r"(readme|license|licence)(\.(md|txt|rst))?|dataset_infos?\.json", re.IGNORECASE)

# Stands for bytes that do not decode. Raising at once would lose the line: decoders run ahead of their readers.
_UNDECODABLE = "\udcff"
codecs.register_error("moe_layer.mark", lambda error: (_UNDECODABLE, error.end))  # type: ignore[attr-defined]


def format_of(path: Path) -> str | None:
    name = Path(path.name.lower())
    return FORMATS.get(Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix)


def find_files(pattern: str, key: str) -> tuple[list[Path], list[Path]]:
    """The files to read, in an order that is the same on every machine, and those of a folder that are passed over."""
    path = Path(pattern).expanduser()
    matches = [path] if path.exists() else [Path(match) for match in glob.glob(str(path), recursive=True)]
    if not matches:
        raise DataError(f"{key}: nothing is at {path.absolute()} (for a Hugging Face data set, use data.dataset)")
    files: set[Path] = set()
    others: set[Path] = set()
    for match in matches:
        if match.is_dir():
            for file in _walk(match):
                (files if format_of(file) and not _ABOUT_THE_DATA.fullmatch(file.name) else others).add(file)
        elif match.is_file():
            files.add(match)
        else:
            raise DataError(f"{key}: {match} is a pipe, a device or a broken link; save the data to a file")
    if not files:
        raise DataError(
            f"{key}: {path} holds no {', '.join(FORMATS)} file; name other text files with a glob, such as '**/*.py'"
        )
    return sorted(files), sorted(others - files)


def _walk(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: cannot be read: {error.strerror}")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))


class InputFile:
    """One open file. `position` counts the bytes read from the disk, for the progress bar."""

    def __init__(self, path: Path, raw: io.BufferedReader, content: Any, encoding: str | None) -> None:
        self.path, self.content, self._raw, self._encoding = path, content, raw, encoding

    @property
    def compressed(self) -> bool:
        return self.content is not self._raw

    @property
    def position(self) -> int:
        return self._raw.tell()

    def text(self) -> IO[str]:
        """Decoded, with every line ending as a line feed. Pass what is read from it through `checked`."""
        head = self.content.peek(4096)[:4096]
        if head.startswith(_ARCHIVE_MAGIC):
            raise DataError(f"{self.path}: is a zip, Office or PDF file; unpack it, or save it as text or CSV")
        if head.startswith(b"version https://git-lfs"):
            raise DataError(f"{self.path}: is a Git LFS pointer, not the data; run `git lfs pull`")
        self._text = io.TextIOWrapper(self.content, _encoding_of(head, self._encoding), errors="moe_layer.mark")
        return self._text

    def checked(self, text: str, line: int) -> str:
        """`text`, which starts on `line`, unless it shows that the file is not in the encoding that was assumed."""
        for mark, fault in ((_UNDECODABLE, f"is not {self._text.encoding} text"), ("\0", "holds a NUL character")):
            if (at := text.find(mark)) >= 0:
                line += text.count("\n", 0, at)
                raise DataError(
                    f"{self.path}, line {line}: {fault}; save the file as plain UTF-8, "
                    "or name its encoding, as in data.encoding=cp1252"
                )
        return text


@contextmanager
def open_file(path: Path, encoding: str | None) -> Iterator[InputFile]:
    try:
        with open(path, "rb") as raw, ExitStack() as stack:
            yield InputFile(path, raw, stack.enter_context(_decompressed(raw)), encoding)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _decompressed(raw: io.BufferedReader) -> Any:
    """By content, because browsers unpack a download and leave its name."""
    head = raw.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.open(raw)
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.open(raw)
    if head.startswith(b"\xfd7zXZ"):
        return lzma.open(raw)
    if head.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))
    return raw


def _encoding_of(head: bytes, named: str | None) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return encoding
    if named is not None:
        return named
    # UTF-16 without a mark: spaces, digits and Latin letters have a zero in every other byte.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 16, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
