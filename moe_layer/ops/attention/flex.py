"""Attention on torch's FlexAttention, for any GPU. Nothing here waits for the device or fixes S."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from moe_layer.core.backends import is_hopper
from moe_layer.core.tracing import mark_dynamic

BLOCK = 128
_NARROWEST_HEAD = 16  # that Triton can multiply
_TILE_SIDES = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")


def attend(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float, sinks: Tensor | None, softcap: float | None
) -> Tensor:
    if torch.compiler.is_compiling():
        return _attend(query, key, value, starts, scale, sinks, softcap)
    query, key, value = (_any_length(x, 2) for x in (query, key, value))
    # Each kind of head, and evaluation, is a graph of its own, and uncompiled flex attention would build all scores.
    with torch.compiler.config.patch(recompile_limit=256):  # type: ignore[attr-defined]
        return _compiled()(query, key, value, _any_length(starts, 1), scale, sinks, softcap)


def _any_length(x: Tensor, axis: int) -> Tensor:
    """The mark goes on a view, so that the caller's own compiled code does not see it."""
    view = x.view_as(x)
    mark_dynamic(view, axis)
    return view


def _attend(
    query: Tensor, key: Tensor, value: Tensor, starts: Tensor, scale: float, sinks: Tensor | None, softcap: float | None
) -> Tensor:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    out, aux = flex_attention(
        _widened(query),
        _widened(key),
        _widened(value),
        score_mod=None if softcap is None else capped,
        block_mask=block_mask(starts),
        scale=scale,
        enable_gqa=True,
        kernel_options=_kernel_options(query, value),
        return_aux=AuxRequest(lse=sinks is not None),
    )
    out = out[..., : value.shape[-1]]
    if sinks is None:
        return out
    share_of_keys = torch.sigmoid(aux.lse - sinks[:, None])  # type: ignore[union-attr, operator]
    return (out * share_of_keys[..., None]).to(out.dtype)


@cache
def _compiled() -> Any:
    return torch.compile(_attend, fullgraph=True, dynamic=False)


def block_mask(starts: Tensor) -> BlockMask:
    """A block of queries sees a range of key blocks that ends on the diagonal. Only the range's ends need the mask."""

    def sees(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[row, query] <= key) & (key <= query)

    S = starts.shape[1]
    # There is one empty block to spare, since the compiler would specialise on a count of 1.
    block = torch.arange((S + 2 * BLOCK - 1) // BLOCK, device=starts.device)
    queries = block[:, None] * BLOCK + torch.arange(BLOCK, device=starts.device)
    by_block = torch.where(queries < S, starts[:, queries.clamp(max=S - 1)], queries + 1)
    diagonal = (by_block <= queries).any(-1).long()  # 0 for a block of nothing but padding

    first_seen = torch.where(diagonal > 0, by_block[..., 0] // BLOCK, block)
    first_whole = ((by_block[..., -1] + BLOCK - 1) // BLOCK).minimum(block)
    # Both rise with the block, so the later blocks that see a block of keys are a range as well.
    later = block > block[:, None]
    whole = (later & (first_whole[:, None] <= block[:, None])).sum(-1)
    masked = (later & (first_seen[:, None] <= block[:, None])).sum(-1) - whole

    slot, own = block, block[:, None]
    masked_keys = torch.where(slot < (first_whole - first_seen)[..., None], first_seen[..., None] + slot, own)
    masked_queries = torch.where(slot == 0, own, own + whole[..., None] + slot)
    tables = (
        *_table(first_whole - first_seen + diagonal, masked_keys),
        *_table(block - first_whole, first_whole[..., None] + slot),
        *_table(masked + diagonal, masked_queries),
        *_table(whole, (own + 1 + slot).expand_as(masked_queries)),
    )
    return BlockMask((S, S), *tables, BLOCK_SIZE=(BLOCK, BLOCK), mask_mod=sees)  # type: ignore[misc, arg-type]


def _table(counts: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """With an axis for heads. The kernels step from row to row by its stride, which a compiled view would set to 0."""
    B, n = counts.shape
    counts, indices = counts.flatten().int(), indices.flatten().clamp(max=n - 1).int()
    return counts.as_strided((B, 1, n), (n, n, 1)), indices.as_strided((B, 1, n, n), (n * n, n * n, n, 1))


def _widened(x: Tensor) -> Tensor:
    return x if x.shape[-1] >= _NARROWEST_HEAD else F.pad(x, (0, _NARROWEST_HEAD - x.shape[-1]))


def _kernel_options(query: Tensor, value: Tensor) -> Any:
    """torch has tiles for heads of 64, 128 and 256. Those that it falls back on can outgrow shared memory."""
    options: dict[str, Any] = {"BACKEND": "TRITON"}  # short rows would get the kernel for decoding
    width = max(query.shape[-1], value.shape[-1])
    if width > 256:
        side, warps = (32, 8) if is_hopper(query.device) and query.itemsize == 2 else (16, 4)
        options.update(dict.fromkeys(_TILE_SIDES, side), num_warps=warps, num_stages=1)
    elif query.dtype == torch.float32:
        options.update(fwd_BLOCK_M=32, fwd_BLOCK_N=32, fwd_num_stages=1)
    elif width > 128 and query.shape[-1] != 256:
        options.update(fwd_BLOCK_M=64, fwd_BLOCK_N=32, fwd_num_stages=2)
    return options
