"""The order of the data, as functions of a draw's number. They store nothing, and no library's release changes them."""

import hashlib
from collections.abc import Sequence

import numpy as np

_ROUNDS = 8
_PARTS = 1 << 24  # weights are rounded to parts of this, which leaves int64 room for 2^39 draws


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
