"""How fixed dispatch cuts a rank's tokens up, and what each chunk keeps for backward. All follows from shapes."""

from typing import NamedTuple

CHUNK_TOKENS = 6144  # smaller chunks hide more of the exchange, but each is a pass over the weights and their gradients
HEADROOM = 1.25  # the pairs whose pre-activation is kept, over those that an evenly loaded rank gets
_SCRATCH_BYTES = 3 * 2**30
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
    longest = min(CHUNK_TOKENS, max(_SCRATCH_BYTES // (worst_a_token * row_bytes), _FEWEST_TOKENS))
    count = int((tokens + longest - 1) // longest)  # compiled code serves all token counts with as many chunks
    chunks = []
    for index in range(count):
        start, stop = tokens * index // count, tokens * (index + 1) // count
        rows, usual_rows = (stop - start) * worst_a_token, (stop - start) * top_k
        kept_rows = rows if worst_a_token <= HEADROOM * top_k else usual_rows * int(4 * HEADROOM) // 4
        chunks.append(Chunk(slice(start, stop), rows, usual_rows, kept_rows if keeps else 0))
    return chunks


def visited_ranks(top_k: int, ranks: int) -> float:
    """How many of the ranks hold one of a token's experts, on average under an even routing."""
    return ranks * (1 - (1 - 1 / ranks) ** top_k)


def keeps_gathered_tokens(top_k: int, ranks: int) -> bool:
    """Only where most of them usually have work on this rank. Otherwise backward gathers them again."""
    return visited_ranks(top_k, ranks) >= ranks / 2
