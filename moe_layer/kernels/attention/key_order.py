"""Which queries see each key, and in what order the tiles of keys are taken."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.attention.plan import KEY_ROWS
from moe_layer.kernels.runtime.launch import cdiv, launch

_CHUNK = 256


def span_ends(starts: Tensor) -> Tensor:
    """Key k is seen by the queries from k to before `ends[k]`."""
    (B, S), ends = starts.shape, torch.empty_like(starts)
    launch(moe_attention_ends, (B * cdiv(S, _CHUNK),), starts.device, starts, ends, S, S.bit_length(), _CHUNK)
    return ends


def longest_first(ends: Tensor, heads: int) -> Tensor:
    """Indices into [heads, B, tiles of a row]. Lengths within a factor of two count as equal, so that neighbours,
    which read the same queries, stay together."""
    B, S = ends.shape
    order = ends.new_empty(heads * B * cdiv(S, KEY_ROWS))
    launch(moe_attention_order, (heads,), ends.device, ends, order, B, S, KEY_ROWS, _CHUNK, num_warps=8)
    return order


@triton.jit(do_not_specialize=["S", "bits"])
def moe_attention_ends(starts, ends, S, bits, CHUNK: tl.constexpr):
    """Counts the queries whose spans start no later than each key, by bisection."""
    row, chunk = tl.program_id(0) // tl.cdiv(S, CHUNK), tl.program_id(0) % tl.cdiv(S, CHUNK)
    keys, count = chunk * CHUNK + tl.arange(0, CHUNK), tl.zeros((CHUNK,), tl.int32)
    for bit in range(bits):
        trial = count + (1 << (bits - 1 - bit))
        count = tl.where(tl.load(starts + row * S + trial - 1, trial <= S, 2**31 - 1) <= keys, trial, count)
    tl.store(ends + row * S + keys, count, keys < S)


@triton.jit(do_not_specialize=["B", "S"])
def moe_attention_order(ends, order, B, S, ROWS: tl.constexpr, CHUNK: tl.constexpr):
    """A counting sort. Each program places one head's tiles."""
    head, tiles = tl.program_id(0), B * tl.cdiv(S, ROWS)
    counts = tl.zeros((16,), tl.int32)
    for first in range(0, tiles, CHUNK):
        counts += tl.sum(_classes(ends, first + tl.arange(0, CHUNK), tiles, S, ROWS), 0)
    places = (tl.cumsum(counts, 0) - counts) * tl.num_programs(0) + head * counts
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        classes = _classes(ends, tile, tiles, S, ROWS)
        place = tl.sum(classes * (places[None, :] + tl.cumsum(classes, 0) - 1), 1)
        tl.store(order + place, head * tiles + tile, tile < tiles)
        places += tl.sum(classes, 0)


@triton.jit
def _classes(ends, tile, tiles, S, ROWS: tl.constexpr):
    """One-hot, with the longest class first."""
    row, key = tile // tl.cdiv(S, ROWS), tile % tl.cdiv(S, ROWS) * ROWS
    length = tl.load(ends + row * S + tl.minimum(key + ROWS, S) - 1, tile < tiles, 0) - key
    doublings = tl.log2(tl.maximum((length - 1).to(tl.float32) / (ROWS // 2), 1.0)).to(tl.int32)
    return ((tl.maximum(15 - doublings, 0)[:, None] == tl.arange(0, 16)) & (tile < tiles)[:, None]).to(tl.int32)
