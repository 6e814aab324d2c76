"""A stable counting sort of the token-expert pairs by expert: count each chunk's, then place them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.core.types import Permutation
from moe_layer.kernels.runtime.launch import cdiv, launch, next_power_of_2

NO_ROW = tl.constexpr(-1)
NO_ROOM = tl.constexpr(-2)  # in row_of_pair: a live pair that max_pairs left out
_MAX_CHUNKS = 256  # each reads the counts of all
_BLOCK = 128  # pairs that a program ranks at a time


def sort_pairs(expert_ids: Tensor, num_experts: int, rows: int) -> Permutation:
    ids, device, pairs = expert_ids.contiguous(), expert_ids.device, expert_ids.numel()
    experts = max(next_power_of_2(num_experts), 64)
    chunk = max(cdiv(pairs, _MAX_CHUNKS * _BLOCK), 1) * _BLOCK
    chunks = max(cdiv(pairs, chunk), 1)

    def new(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=device)

    counts = new(chunks, experts)
    result = Permutation(new(num_experts + 1), new(rows), new(*ids.shape))
    launch(moe_sort_count, (chunks,), device, ids, counts, pairs, chunk, num_experts, experts, _BLOCK)
    launch(moe_sort_place, (chunks,), device, ids, counts, *result, pairs, chunk, rows, num_experts, experts, _BLOCK)
    return result


@triton.jit
def _load_ids(ids, pair, pairs, E: tl.constexpr):
    expert = tl.load(ids + pair, pair < pairs, -1)
    live = (expert >= 0) & (expert < E)
    return tl.where(live, expert, 0).to(tl.int32), live


@triton.jit(do_not_specialize=["pairs", "chunk"])
def moe_sort_count(ids, counts, pairs, chunk, E: tl.constexpr, EXPERTS: tl.constexpr, BLOCK: tl.constexpr):
    first = tl.program_id(0) * chunk
    count = tl.zeros((EXPERTS,), tl.int32)
    for step in range(0, chunk, BLOCK):
        chosen, live = _load_ids(ids, first + step + tl.arange(0, BLOCK), pairs, E)
        count += tl.histogram(chosen, EXPERTS, mask=live)
    tl.store(counts + tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS), count)


@triton.jit
def _sum_counts(counts, EXPERTS: tl.constexpr):
    """Each expert's pairs in the chunks before this program's, and in all."""
    HEIGHT: tl.constexpr = max(4096 // EXPERTS, 1)
    earlier = tl.zeros((HEIGHT, EXPERTS), tl.int32)
    total = earlier
    for first in range(0, tl.num_programs(0), HEIGHT):
        chunk = first + tl.arange(0, HEIGHT)[:, None]
        count = tl.load(counts + chunk * EXPERTS + tl.arange(0, EXPERTS)[None, :], chunk < tl.num_programs(0), 0)
        earlier += tl.where(chunk < tl.program_id(0), count, 0)
        total += count
    return tl.sum(earlier, 0), tl.sum(total, 0)


@triton.jit(do_not_specialize=["pairs", "chunk", "rows"])
def moe_sort_place(
    ids,
    counts,
    offsets,
    pair_of_row,
    row_of_pair,
    pairs,
    chunk,
    rows,
    E: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    expert, lane = tl.arange(0, EXPERTS), tl.arange(0, BLOCK)
    earlier, totals = _sum_counts(counts, EXPERTS)
    ends = tl.cumsum(totals, 0)
    live_pairs = tl.sum(totals)
    if tl.program_id(0) == 0:
        tl.store(offsets, 0)
        tl.store(offsets + 1 + expert, tl.minimum(ends, rows), expert < E)

    next_row = ends - totals + earlier
    for step in range(0, chunk, BLOCK):
        pair = tl.program_id(0) * chunk + step + lane
        chosen, live = _load_ids(ids, pair, pairs, E)
        earlier_twins = (tl.where(live, chosen, -1)[:, None] == chosen[None, :]) & (lane[:, None] < lane[None, :])
        row = tl.where(live, tl.gather(next_row, chosen, 0) + tl.sum(earlier_twins.to(tl.int32), 0), NO_ROW)
        next_row += tl.histogram(chosen, EXPERTS, mask=live)
        tl.store(row_of_pair + pair, tl.where(row < rows, row, NO_ROOM), pair < pairs)
        tl.store(pair_of_row + row, pair, (row >= 0) & (row < rows))
        tl.store(pair_of_row + pair, NO_ROW, (pair >= live_pairs) & (pair < rows))  # here `pair` counts rows
