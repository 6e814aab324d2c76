"""Which ranks each token visits, and the rows that go to them. Nothing here communicates or waits for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.core.types import FP8_BLOCK, Fp8, Permutation, Routing
from moe_layer.ops.api import permute, quantise_rows
from moe_layer.ops.fp8 import dequantise_rows


class DispatchLayout(NamedTuple):
    """With two experts on each of two ranks and ids [[0, 1], [3, 0]], pairs is [[2, 0], [1, 1]]: three rows travel."""

    owned: Tensor  # [T, K, EP]: whether the rank holds the slot's expert
    pairs: Tensor  # [T, EP]: how many of the token's experts the rank holds
    visits: Tensor  # [T, EP]: whether the token goes there


class SendBuffer(NamedTuple):
    """Rows in rank order. There is room for T·min(K, EP), because the host does not know their number yet."""

    rows: Tensor
    metadata: Tensor  # int32: each row's K expert ids as its destination numbers them, then the bits of its K weights
    destinations: Tensor  # [T, min(K, EP)]: the ranks that each token visits, in order, and EP in unused slots
    permutation: Permutation


def plan_visits(expert_ids: Tensor, experts_per_rank: int, ranks: int) -> DispatchLayout:
    owned = (expert_ids // experts_per_rank)[..., None] == torch.arange(ranks, device=expert_ids.device)
    pairs = owned.sum(1, dtype=torch.int32)
    return DispatchLayout(owned, pairs, pairs > 0)


def pack(x: Tensor, routing: Routing, visits: Tensor, experts_per_rank: int, backend: str) -> SendBuffer:
    """Copies each token once per rank that it visits: `permute`, with ranks in the place of experts."""
    ranks, K = visits.shape[1], routing.expert_ids.shape[1]
    destinations = torch.where(visits, torch.arange(ranks, dtype=torch.int32, device=x.device), ranks)
    if ranks > K:
        destinations = destinations.topk(K, largest=False).values
    rows, permutation = permute(x, destinations, ranks, backend=backend)

    visit_of_row = permutation.pair_of_row.clamp(min=0)
    metadata = torch.cat(
        [routing.expert_ids.clamp(-1, ranks * experts_per_rank).int(), routing.weights.contiguous().view(torch.int32)],
        1,
    ).index_select(0, visit_of_row // destinations.shape[1])
    metadata[:, :K].sub_(destinations.flatten().index_select(0, visit_of_row)[:, None], alpha=experts_per_rank)
    return SendBuffer(rows, metadata, destinations, permutation)


def read_metadata(metadata: Tensor, top_k: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Expert ids and weights. The ids of experts held elsewhere are out of range, so they mean no work."""
    ids, bits = (part.clone(memory_format=torch.contiguous_format) for part in metadata.tensor_split([top_k], 1))
    return ids, bits.view(dtype)


def to_fp8_words(x: Tensor, backend: str) -> Tensor:
    """Each row's FP8 values, then its scales, as 16-bit words: a dtype that every kernel and every wire can move."""
    parts = quantise_rows(x, backend)
    return torch.cat([part.clone(memory_format=torch.contiguous_format).view(torch.bfloat16) for part in parts], 1)


def from_fp8_words(words: Tensor, dtype: torch.dtype) -> Tensor:
    """The rows, rounded. When the experts quantise them again, they get the very values that the sender had."""
    blocks = math.ceil(words.shape[1] / (FP8_BLOCK // 2 + 2))  # the last may be short, and each scale takes two words
    values, scales = words.tensor_split([words.shape[1] - 2 * blocks], 1)
    return dequantise_rows(Fp8(values.view(torch.float8_e4m3fn), scales.view(torch.float32)), dtype)


def ration(wanted: list[int], limit: int) -> list[int]:
    """Shares `limit` rows among senders, cutting the largest requests first: [1, 9, 9] and 8 give [1, 3, 4]."""
    granted = list(wanted)
    for served, sender in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        granted[sender] = min(wanted[sender], limit // (len(wanted) - served))
        limit -= granted[sender]
    return granted


def heaviest_visits(layout: DispatchLayout, weights: Tensor, allowed: list[int]) -> Tensor:
    """For each rank r, keeps the allowed[r] tokens with the most routing weight there. Earlier tokens win ties."""
    at_stake = torch.where(layout.owned, weights.abs()[..., None], 0).sum(1)
    order = at_stake.masked_fill(~layout.visits, -1).argsort(dim=0, descending=True, stable=True)
    limits = torch.tensor(allowed, device="cpu").to(weights.device, non_blocking=True)
    fits = torch.arange(len(order), device=weights.device)[:, None] < limits
    return torch.zeros_like(fits).scatter_(0, order, fits)
