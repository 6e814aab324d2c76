"""The order of the data, as functions of a draw's number. They store nothing, and no library's release changes them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_ROUNDS = 8
_PARTS = 1 << 24  # weights are rounded to parts of this, which leaves int64 room for 2^39 draws
_SHUFFLED_TOGETHER = 8  # draws of a mix


class Pool(NamedTuple):
    """What the order needs to know of a source."""

    size: int  # in sequences
    share: float  # of the draws
    taken: int = 0  # before the order's `start`
    since: int = 0  # as for `in_epochs`


@dataclass(frozen=True)
class Order:
    """Says which sequence of which source each draw takes, from draw number `start` on."""

    pools: Sequence[Pool]
    seed: int
    start: int = 0

    def taken(self, draws: np.ndarray) -> np.ndarray:
        """Returns [sources, len(draws)]: the sequences that each source has given in all, after so many draws."""
        counts = shares_of(np.append(self.start, draws), [pool.share for pool in self.pools])
        return counts[:, 1:] - counts[:, :1] + np.array([[pool.taken] for pool in self.pools])

    def between(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns each draw's source, and the index of its sequence in that source."""
        draws, taken = np.arange(start, stop), self.taken(np.arange(start, stop + 1))
        sources, indices = np.diff(taken).argmax(0), np.empty(len(draws), np.int64)
        for source, pool in enumerate(self.pools):
            is_own = sources == source
            indices[is_own] = in_epochs(taken[source, :-1][is_own], pool.size, self.seed, pool.since)
        if len(self.pools) == 1:
            return sources, indices
        # Sources take turns, and so do ranks. Without this, a rank could always get the same source.
        order = np.lexsort((scrambled(draws.astype(np.uint64)), draws // _SHUFFLED_TOGETHER))
        return sources[order], indices[order]


def in_epochs(draws: np.ndarray, size: int, seed: int, since: int = 0) -> np.ndarray:
    """Returns which of `size` sequences each draw takes. Every epoch takes each once, in an order of its own.

    `since` is the step after which this data came into the run. Data that has changed a little would otherwise
    start with nearly the same sequences as the run did.
    """
    epochs, places = np.divmod(draws, size)
    for epoch in np.unique(epochs):
        key = f"{seed} {epoch} {since}" if since else f"{seed} {epoch}"
        places[epochs == epoch] = shuffled(places[epochs == epoch], size, key)
    return places


def shares_of(draws: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    """Returns [sources, len(draws)]: how many of the first `draws` go to each source of a mix.

    The draws are divided between the two halves of the sources as evenly as whole numbers allow, and so on down. One
    more draw therefore adds one to one source, and no source strays from its share by more than log2(sources) / 2.
    """
    if len(weights) == 1:
        return draws[None]
    first, second = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    parts = round(_PARTS * sum(first) / (sum(weights) or 1))
    to_first = (draws * parts + _PARTS // 2) // _PARTS
    return np.concatenate([shares_of(to_first, first), shares_of(draws - to_first, second)])


def shuffled(places: np.ndarray, size: int, key: str) -> np.ndarray:
    """Returns what the permutation of range(size) that `key` names has at `places`.

    A Feistel network permutes the numbers of 2·half bits. One that lands past `size` goes through it again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    low_bits = (np.uint64(1) << half) - np.uint64(1)
    round_keys = np.frombuffer(hashlib.shake_128(key.encode()).digest(8 * _ROUNDS), "<u8")
    values = places.astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low_bits
        for round_key in round_keys:
            left, right = right, left ^ (scrambled(right + round_key) & low_bits)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def scrambled(x: np.ndarray) -> np.ndarray:
    """Hashes each uint64 with SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
