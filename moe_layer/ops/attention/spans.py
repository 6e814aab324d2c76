"""Which keys each query of a packed row sees.

Whether a layer is global, sliding or chunked, a query sees one span of keys, which ends at the query itself. So the
start of each span is the whole mask. All of it is computed on the device, in shapes that depend on [B, S] alone.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

BLOCK = 128


class Spans(NamedTuple):
    """Tensors only, so that a compiled layer takes it as an input and one graph serves every kind of window."""

    starts: Tensor  # int32 [B, S]: the first key that each query sees. It never falls along a row.
    blocks: tuple[Tensor, ...]  # the counts and indices of a `BlockMask`, in the order of its arguments

    def block_mask(self) -> BlockMask:
        starts, S = self.starts, self.starts.shape[1]

        def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (starts[row, query] <= key) & (key <= query)

        return BlockMask((S, S), *self.blocks, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc, arg-type]

    def dense_mask(self) -> Tensor:
        """[B, 1, S, S], True where a query sees a key."""
        index = torch.arange(self.starts.shape[1], device=self.starts.device)
        return (self.starts[:, None, :, None] <= index) & (index <= index[:, None])


def spans_of(position_ids: Tensor, *, window: int | None = None, chunk: int | None = None) -> Spans:
    """`position_ids` count from 0 in each document, and so do chunks. A `window` includes the query."""
    earlier = position_ids if chunk is None else position_ids % chunk
    if window is not None:
        earlier = earlier.clamp(max=window - 1)
    starts = (torch.arange(position_ids.shape[1], device=position_ids.device) - earlier).int()
    partial, full = _blocks_seen(starts)
    return Spans(starts, (*_listed(partial), *_listed(full), *_listed(partial.mT), *_listed(full.mT)))


def _blocks_seen(starts: Tensor) -> tuple[Tensor, Tensor]:
    """Two of [B, query blocks, key blocks]: the blocks that need the mask, and those that are seen whole."""
    B, S = starts.shape
    by_block = F.pad(starts, (0, -S % BLOCK), value=S).view(B, -1, BLOCK)  # queries beyond the row see nothing
    first_query, last_query = by_block[:, :, :1], by_block[:, :, -1:]
    edge = torch.arange(0, S, BLOCK, device=starts.device)
    seen = (first_query < edge + BLOCK) & (edge <= edge[:, None])
    full = (last_query <= edge) & (edge < edge[:, None])
    return seen & ~full, full


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their indices first. The kernels take the strides of these for granted."""
    B, rows, columns = blocks.shape
    flags = blocks.to(torch.int32, memory_format=torch.contiguous_format)
    counts, indices = flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()
    return counts.view(B, 1, rows), indices.view(B, 1, rows, columns)
