"""The token counts that micro-batches are padded to, so that a few CUDA graphs serve them all."""

from collections.abc import Iterator

_SMALLEST_STEP = 128
_PER_DOUBLING = 8  # padding then adds 4% on average, and only to the dense parts of a layer


def bucket_of(tokens: int) -> int:
    step = max((1 << max(tokens.bit_length() - 1, 0)) // _PER_DOUBLING, _SMALLEST_STEP)
    return max(-(-tokens // step), 1) * step


def buckets_between(fewest: int, most: int) -> Iterator[int]:
    tokens = bucket_of(fewest)
    while tokens <= most:
        yield tokens
        tokens = bucket_of(tokens + 1)
