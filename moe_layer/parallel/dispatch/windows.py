"""Bounds the chunks that are on the wire at once, so that their buffers do not grow with the sequence."""

import functools
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import torch
from torch import Tensor

from moe_layer.core import long_calls
from moe_layer.kernels.rows import sum_slots
from moe_layer.parallel.dispatch.chunks import Chunk
from moe_layer.parallel.wire import Arrival

Started = TypeVar("Started")


class Arriving(Generic[Started]):
    """Starts the transfers of the first chunks at once, and one more whenever a chunk is taken."""

    def __init__(self, chunks: Sequence[Chunk], start: Callable[[Chunk], Started]) -> None:
        self._later = map(start, chunks)
        self._started = deque(itertools.islice(self._later, _window(chunks)))

    def take(self) -> Started:
        self._started.extend(itertools.islice(self._later, 1))
        return self._started.popleft()


class Returning:
    """Sums what the ranks send back for each chunk of x's tokens, as late as the window allows."""

    def __init__(self, chunks: Sequence[Chunk], x: Tensor, expert_ids: Tensor, experts_per_rank: int) -> None:
        self._chunks, self._window = iter(chunks), _window(chunks)
        self._x, self._expert_ids, self._experts_per_rank = x, expert_ids, experts_per_rank
        self._started: deque[Arrival] = deque()

    def add(self, arrival: Arrival) -> None:
        self._started.append(arrival)
        if len(self._started) > self._window:
            self._sum_oldest()

    def total(self) -> Tensor:
        while self._started:
            self._sum_oldest()
        return self._total

    @functools.cached_property
    def _total(self) -> Tensor:
        """Made only when it is needed, which for a short call is after the experts' scratch has been freed."""
        return torch.empty_like(self._x)

    def _sum_oldest(self) -> None:
        tokens = next(self._chunks).tokens
        sum_slots(self._started.popleft()(), self._expert_ids[tokens], self._experts_per_rank, self._total[tokens])


def _window(chunks: Sequence[Chunk]) -> int:
    """The first chunk is the smallest, so a call within the limit has all its chunks on the wire."""
    return max(long_calls.MOST_TOKENS_AT_ONCE // chunks[0].size, 1)
