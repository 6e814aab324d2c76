"""Arrays on disk whose blocks are checked as they are read, since a corpus can be too large to check at each start."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from moe_layer.train.data.config import DataError

FACTS = "facts.json"
_BLOCK = 1 << 14
_CRC = np.dtype("<u4")


def write_checksums(path: Path) -> None:
    with open(path, "rb") as file, open(_checksums_of(path), "wb") as checksums:
        while block := file.read(_BLOCK):
            checksums.write(zlib.crc32(block).to_bytes(_CRC.itemsize, "little"))


def read_rows(path: Path, dtype: np.dtype, width: int) -> Iterator[np.ndarray]:
    """Yields a whole file in arrays of [rows, width]. A map's pages would count as this process's memory."""
    with open(path, "rb") as file, open(_checksums_of(path), "rb") as checksums:
        while block := file.read(_BLOCK):
            if zlib.crc32(block).to_bytes(_CRC.itemsize, "little") != checksums.read(_CRC.itemsize):
                raise _damaged(path)
            yield np.frombuffer(block, dtype).reshape(-1, width)


def _damaged(path: Path) -> DataError:
    with suppress(OSError):
        path.with_name(FACTS).unlink()  # so that the next start builds the folder again
    return DataError(f"the token cache is damaged: {path} differs from its checksum. Start again, to build it anew")


class CheckedArray:
    """Rows of `width` numbers."""

    def __init__(self, path: Path, dtype: np.dtype, width: int = 1) -> None:
        self._path, self._bytes, self._dtype, self._width = path, np.memmap(path, np.uint8, "r"), dtype, width
        self._checksums = np.memmap(_checksums_of(path), _CRC, "r")

    def rows(self, start: int, count: int) -> np.ndarray:
        """Returns [count, width], or fewer rows at the end."""
        size = self._width * self._dtype.itemsize
        first, end = start * size, min((start + count) * size, len(self._bytes))
        for block in range(first // _BLOCK, -(-end // _BLOCK)):
            if zlib.crc32(self._bytes[block * _BLOCK : (block + 1) * _BLOCK].data) != self._checksums[block]:
                raise _damaged(self._path)
        return self._bytes[first:end].view(self._dtype).reshape(-1, self._width)


def _checksums_of(path: Path) -> Path:
    return path.with_suffix(".crc")
