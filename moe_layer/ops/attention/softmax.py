"""Softmax attention within spans. Queries, keys and values are [B, heads, S, D], and so is the result.

Keys and values may have fewer heads than queries, and values another width. A sink is one more logit for each head,
whose value is zero.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, flex_attention

from moe_layer.core.backends import is_hopper
from moe_layer.ops.attention.spans import Spans

_NARROWEST_HEAD = 16  # that Triton can multiply
# By the width of a head. Smaller tiles than torch's waste less at the documents' borders.
_HOPPER_TILES = {
    64: {"fwd_BLOCK_N": 64, "bwd_BLOCK_M1": 32, "bwd_BLOCK_N2": 32, "bwd_num_warps": 4},
    128: {"fwd_BLOCK_M": 64, "fwd_num_warps": 4},
}


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave them in fp32
    if dropout or not _has_flex_kernels(query):
        return _masked(query, key, value, spans, scale, sinks, softcap, dropout)
    if torch.compiler.is_compiling():
        return _flex(query, key, value, spans, scale, sinks, softcap)
    # Each shape, and evaluation, is a graph of its own, and uncompiled flex attention would build all scores.
    with torch.compiler.config.patch(recompile_limit=256):  # type: ignore[attr-defined]
        return _compiled_flex()(query, key, value, spans, scale, sinks, softcap)


def _has_flex_kernels(query: Tensor) -> bool:
    return query.is_cuda and query.dtype != torch.float64


def _flex(
    query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float, sinks: Tensor | None, softcap: float | None
) -> Tensor:
    def capped(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        assert softcap is not None
        return softcap * torch.tanh(score / softcap)

    out, aux = flex_attention(
        _widened(query),
        _widened(key),
        _widened(value),
        score_mod=None if softcap is None else capped,
        block_mask=spans.block_mask(),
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
def _compiled_flex() -> Any:
    return torch.compile(_flex, fullgraph=True, dynamic=False)


def _widened(x: Tensor) -> Tensor:
    return x if x.shape[-1] >= _NARROWEST_HEAD else F.pad(x, (0, _NARROWEST_HEAD - x.shape[-1]))


def _kernel_options(query: Tensor, value: Tensor) -> Any:
    options: dict[str, Any] = {"BACKEND": "TRITON"}  # short rows would get the kernel for decoding
    # torch has tiles for heads of 64, 128 and 256. Those that it falls back on can outgrow shared memory.
    if query.dtype == torch.float32:
        options.update(fwd_BLOCK_M=32, fwd_BLOCK_N=32, fwd_num_stages=1)
    elif query.shape[-1] > 128 and query.shape[-1] != 256:
        options.update(fwd_BLOCK_M=64, fwd_BLOCK_N=32, fwd_num_stages=2)
    elif query.shape[-1] == value.shape[-1] and is_hopper(query.device):
        options.update(_HOPPER_TILES.get(query.shape[-1], {}))
    return options


def _masked(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    scale: float,
    sinks: Tensor | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    if sinks is None and softcap is None:
        return F.scaled_dot_product_attention(query, key, value, spans.dense_mask(), dropout, scale=scale)
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~spans.dense_mask(), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks[:, None, None].to(total.dtype))
    return F.dropout((scores - total).exp(), dropout).to(value.dtype) @ value
