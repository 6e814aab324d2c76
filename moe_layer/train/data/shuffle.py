"""A shuffle that stores nothing, and that no library's release can change."""

import hashlib

import numpy as np

_ROUNDS = 8


def shuffled(places: np.ndarray, size: int, key: str) -> np.ndarray:
    """What the permutation of range(size) that `key` names has at `places`.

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
            left, right = right, left ^ (_mix(right + round_key) & low_bits)
        values[pending] = (left << half) | right
        pending = pending[values[pending] >= size]
    return values.astype(np.int64)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))
