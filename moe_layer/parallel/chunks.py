"""How fixed dispatch cuts a rank's tokens up, and what each chunk keeps for backward. All follows from shapes."""

from itertools import accumulate, pairwise
from typing import NamedTuple

# Each chunk is one more pass over the weights and their gradients, but nothing hides the first on its way out or the
# last on its way back. So those two have at most this many tokens, and the ones between them twice as many.
CHUNK_TOKENS = 4096
HEADROOM = 1.25  # the pairs whose pre-activation is kept, over those that an evenly loaded rank gets
_SCRATCH_BYTES = 17 * 2**28
_FEWEST_TOKENS = 256


class Chunk(NamedTuple):
    tokens: slice  # of each rank's
    rows: int  # the pairs that may arrive: a bound that holds for any routing, and sizes scratch alone
    usual_rows: int  # and those that do when the ranks are even
    kept_rows: int

    @property
    def size(self) -> int:
        return self.tokens.stop - self.tokens.start


def plan_chunks(tokens: int, top_k: int, ranks: int, experts_per_rank: int, row_bytes: int, keeps: bool) -> list[Chunk]:
    """`row_bytes` is the scratch that backward needs for a pair. `keeps` is False if it recomputes, or will not run."""
    worst_a_token = ranks * top_k if top_k <= experts_per_rank else ranks * experts_per_rank
    limits = _chunk_limits(tokens, max(_SCRATCH_BYTES // (worst_a_token * row_bytes), _FEWEST_TOKENS))
    chunks = []
    for start, stop in pairwise(tokens * edge // sum(limits) for edge in accumulate(limits, initial=0)):
        rows, usual_rows = (stop - start) * worst_a_token, (stop - start) * top_k
        chunks.append(Chunk(slice(start, stop), rows, usual_rows, min(int(HEADROOM * usual_rows), rows) * keeps))
    return chunks


def _chunk_limits(tokens: int, longest: int) -> list[int]:
    """The most tokens of each chunk, for as few chunks as will do."""
    outer, inner = min(CHUNK_TOKENS, longest), min(2 * CHUNK_TOKENS, longest)
    return [outer] if tokens <= outer else [outer, *[inner] * -((2 * outer - tokens) // inner), outer]


def keeps_gathered_tokens(top_k: int, ranks: int) -> bool:
    """Only where most of them usually have work on this rank. Otherwise backward gathers them again."""
    return 1 - (1 - 1 / ranks) ** top_k >= 0.5
