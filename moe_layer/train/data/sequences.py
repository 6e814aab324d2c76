"""Sequences are numbered, and any one can be read by itself. These kinds need no index on disk."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from moe_layer.train.data.order import shuffled


class Sequences(Protocol):
    def __len__(self) -> int: ...

    def pieces(self, index: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        """Yields, for each document in the sequence, its stored tokens and those that follow them, or one fewer."""

    def totals(self, indices: np.ndarray) -> tuple[int, int]:
        """Returns the real tokens and the targets of these sequences. Each rank needs them for the whole batch."""


class Stretch(NamedTuple):
    """A part of a file's tokens."""

    read: Callable[[int, int], np.ndarray]  # from a start, a count of tokens in the stored form
    start: int
    stop: int


class TokenStream:
    """Stretches, end to end."""

    def __init__(self, stretches: Sequence[Stretch]) -> None:
        self._stretches = stretches
        self._starts = [0, *itertools.accumulate(stop - start for _, start, stop in stretches)]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns so many tokens, or fewer where a stretch ends. No document crosses that border."""
        index = bisect.bisect_right(self._starts, start) - 1
        stretch = self._stretches[index]
        at = stretch.start + start - self._starts[index]
        return stretch.read(at, min(count, stretch.stop - at))


@dataclass(frozen=True)
class CutStream:
    """Text that is cut every `seq_len` tokens. Its documents are found as it is read, so its size costs nothing."""

    stream: TokenStream
    seq_len: int

    def __len__(self) -> int:
        return -(-max(len(self.stream) - 1, 0) // self.seq_len)  # the last token has no label

    def pieces(self, index: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for tokens, following in self._stretches(index):
            borders = [0, *(np.flatnonzero(tokens[1:] < 0) + 1).tolist(), len(tokens)]
            yield from ((tokens[start:stop], following[start:stop]) for start, stop in itertools.pairwise(borders))

    def totals(self, indices: np.ndarray) -> tuple[int, int]:
        parts = [part for index in indices.tolist() for part in self._stretches(index)]
        return sum(len(tokens) for tokens, _ in parts), sum(int((following >= 0).sum()) for _, following in parts)

    def _stretches(self, index: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        at, end = index * self.seq_len, min((index + 1) * self.seq_len, len(self.stream))
        while at < end:
            tokens = self.stream.read(at, end - at + 1)
            yield tokens[: end - at], tokens[1:]
            at += len(tokens)


@dataclass(frozen=True)
class Sample:
    """The sequences at `places` in one fixed shuffle of `whole`."""

    whole: Sequences
    places: range

    @classmethod
    def of(cls, whole: Sequences) -> "Sample":
        return cls(whole, range(len(whole)))

    def __len__(self) -> int:
        return len(self.places)

    def in_whole(self, indices: np.ndarray) -> np.ndarray:
        return shuffled(self.places.start + indices, len(self.whole), "held out")  # stored runs depend on this key


class Concatenation:
    """The sequences of a mix: those of each source, one source after another."""

    def __init__(self, parts: Sequence[Sequences]) -> None:
        self._parts = parts
        self.starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def pieces(self, index: int) -> Iterable[tuple[np.ndarray, np.ndarray]]:
        part = bisect.bisect_right(self.starts, index) - 1
        return self._parts[part].pieces(index - self.starts[part])

    def totals(self, indices: np.ndarray) -> tuple[int, int]:
        owners = np.searchsorted(self.starts, indices, "right") - 1
        totals = [self._parts[part].totals(indices[owners == part] - self.starts[part]) for part in np.unique(owners)]
        return sum(tokens for tokens, _ in totals), sum(targets for _, targets in totals)
