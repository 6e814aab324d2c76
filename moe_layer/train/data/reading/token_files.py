"""Files that hold token ids already, read where they lie: Megatron's, llm.c's, NumPy's, and those with no header."""

import bisect
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_layer.train.console import one_line
from moe_layer.train.data.config import TOKEN_DTYPES, DataError
from moe_layer.train.data.reading.files import file_states

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # the magic, the version, the dtype, the sequences, the documents' borders
_MEGATRON_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the first of the header's 256 int32; the third is the count
_LLM_C_HEADER_BYTES = 1024
_PROBE_BYTES = 1 << 13


class _Layout(NamedTuple):
    dtype: np.dtype
    offset: int = 0  # of the first token, in bytes
    tokens: int | None = None  # how many, if a header says


@dataclass(frozen=True)
class _MegatronIndex:
    """Lists each sequence's length, then each one's place in bytes, then the sequence that starts each document."""

    path: Path
    layout: _Layout
    sequences: int
    borders: int

    @classmethod
    def open(cls, path: Path) -> "_MegatronIndex":
        with open(path, "rb") as file:
            header = file.read(_MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size)
        magic, version, code, sequences, borders = _MEGATRON_HEADER.unpack(header)
        if (magic, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_DTYPES:
            raise DataError(f"{path}: is not an index of tokens that Megatron wrote (MMIDIDX, version 1)")
        if path.stat().st_size != _MEGATRON_HEADER.size + 12 * sequences + 8 * borders:
            raise DataError(f"{path}: its size does not fit its header, so it is cut short or holds more than text")
        dtype, count = np.dtype(_MEGATRON_DTYPES[code]), 0
        if sequences:
            (length,) = np.fromfile(path, "<i4", 1, offset=_MEGATRON_HEADER.size + 4 * (sequences - 1))
            (place,) = np.fromfile(path, "<i8", 1, offset=_MEGATRON_HEADER.size + 12 * sequences - 8)
            count = int(place) // dtype.itemsize + int(length)
        return cls(path, _Layout(dtype, 0, count), sequences, borders)

    def starts_between(self, start: int, stop: int) -> np.ndarray:
        """Returns the places, in tokens, at which documents start."""
        table = np.asarray(np.memmap(self.path, "<i8", "r", _MEGATRON_HEADER.size + 4 * self.sequences))
        places, firsts, width = table[: self.sequences], table[self.sequences :], self.layout.dtype.itemsize
        # The arrays are not aligned, so NumPy's own search would copy them whole.
        low, high = (bisect.bisect_left(firsts, bisect.bisect_left(places, at * width)) for at in (start, stop))
        return places[firsts[low:high]] // width


class TokenFile:
    """A document ends where the file's index says, or else with the end-of-text token."""

    def __init__(self, path: Path, dtype: str | None, *, end_id: int | None, vocab_size: int) -> None:
        self.path, self.name, self._end_id, self._vocab_size = path, str(path), end_id, vocab_size
        try:
            self.size = path.stat().st_size
            self._index = _MegatronIndex.open(index) if (index := path.with_suffix(".idx")).is_file() else None
            self._layout = _layout_of(path, dtype) if self._index is None else self._index.layout
        except OSError as error:
            raise DataError(f"{error.filename}: cannot be read: {error.strerror}") from None
        self.count, rest = divmod(self.size - self._layout.offset, self._layout.dtype.itemsize)
        if rest or self._layout.tokens not in (None, self.count):
            tokens = "a whole number of" if self._layout.tokens is None else f"the {self._layout.tokens:,} stated"
            raise DataError(f"{path}: {self.size:,} bytes do not hold {tokens} tokens of {self._layout.dtype.name}")
        if self._index is None and end_id is None:
            raise DataError(f"{path}: the tokenizer has no end-of-text token, which would say where documents end")

    def identity(self) -> Any:
        files = [self.path] if self._index is None else [self.path, self._index.path]
        return file_states(files), self._layout.dtype.str, self._end_id

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns so many tokens, or fewer at the end. As in the cache, a document's first token is `~id`."""
        first, stop = max(start - 1, 0), min(start + count, self.count)
        dtype, offset, _ = self._layout
        ids = np.fromfile(self.path, dtype, stop - first, offset=offset + first * dtype.itemsize)
        if len(ids) < stop - first:
            raise DataError(f"{self.path}: has become shorter since the job started")
        if len(unknown := np.flatnonzero((ids < 0) | (ids >= self._vocab_size))):
            raise DataError(
                f"{self.path}, token {first + unknown[0] + 1:,}: id {ids[unknown[0]]:,} is not in the model's "
                f"vocabulary of {self._vocab_size:,}. Check data.tokenizer, and that the ids are {dtype.name}"
            )
        if self._index is None:
            starts = np.flatnonzero(ids[:-1] == self._end_id) + 1
        else:
            starts = self._index.starts_between(first, stop) - first
        tokens = ids.astype(np.int32)
        starts = np.append(starts, 0) if start == 0 and len(tokens) else starts
        tokens[starts] = ~tokens[starts]
        return tokens[start - first :]


def _layout_of(path: Path, stated: str | None) -> _Layout:
    with open(path, "rb") as file:
        top = file.read(_PROBE_BYTES)
    if top.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy_layout(path)
    if (dtype := _LLM_C_DTYPES.get(int.from_bytes(top[:4], "little"))) is not None:
        return _Layout(np.dtype(dtype), _LLM_C_HEADER_BYTES, int.from_bytes(top[8:12], "little"))
    if top.startswith(b"version https://git-lfs"):
        raise DataError(f"{path}: is a Git LFS pointer, not the data; run `git lfs pull`")
    if top.startswith((b"\x1f\x8b\x08", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"PK\x03\x04")):
        raise DataError(f"{path}: is compressed. Token files are read in place, so unpack it")
    if stated is None:
        raise DataError(
            f"{path}: has no header and no .idx file beside it to say how wide its ids are; set data.token_dtype to "
            f"one of {', '.join(TOKEN_DTYPES)}"
        )
    layout = _Layout(np.dtype(stated).newbyteorder("<"))
    width = layout.dtype.itemsize
    low, high = np.frombuffer(top, layout.dtype, len(top) // (2 * width) * 2).reshape(-1, 2).T
    # Read at half their width, ids are all within the vocabulary, and every second one is their nearly empty top half.
    if len(high) and high.max() < 8 and len(np.unique(low)) > 16:
        raise DataError(f"{path}: every second id is near 0, so the ids are wider than data.token_dtype={stated} says")
    return layout


def _numpy_layout(path: Path) -> _Layout:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except ValueError as error:
        raise DataError(f"{path}: cannot be read as an array of token ids: {one_line(error)}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(
            f"{path}: must hold integers in one dimension, with no padding, got {array.dtype} of shape {array.shape}"
        )
    return _Layout(array.dtype, array.offset, len(array))
