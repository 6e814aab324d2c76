"""Attention in plain torch with a dense mask: for CPUs, float64 and dropout."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BLOCK = 256


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    scale: float,
    sinks: Tensor | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """Where reading `starts` costs nothing, each block of queries meets only the blocks of keys that it can see."""
    if torch.compiler.is_compiling() or not starts.is_cpu or starts.shape[1] <= _BLOCK:
        return _last_queries(query, key, value, starts, scale, sinks, softcap, dropout)
    queries, keys, values = (x.split(_BLOCK, 2) for x in (query, key, value))
    outs = []
    for last, block_starts in enumerate(starts.split(_BLOCK, 1)):
        first = min(int(block_starts.min()) // _BLOCK, last)
        seen = torch.cat(keys[first : last + 1], 2), torch.cat(values[first : last + 1], 2)
        outs.append(_last_queries(queries[last], *seen, block_starts - first * _BLOCK, scale, sinks, softcap, dropout))
    return torch.cat(outs, 2)


def _last_queries(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    scale: float,
    sinks: Tensor | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """The queries belong to the last of the keys' tokens. Padding sees itself here, so that its softmax is finite."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    keys = torch.arange(key.shape[2], device=key.device)
    queries, starts = keys[key.shape[2] - query.shape[2] :, None], starts[:, None, :, None]
    mask = (starts.minimum(queries) <= keys) & (keys <= queries)
    if sinks is None and softcap is None:
        out = F.scaled_dot_product_attention(query, key, value, mask, dropout, scale=scale)
    else:
        out = F.dropout(_probabilities(query, key, mask, scale, sinks, softcap), dropout).to(value.dtype) @ value
    return out.masked_fill(starts > queries, 0)


def _probabilities(
    query: Tensor, key: Tensor, mask: Tensor, scale: float, sinks: Tensor | None, softcap: float | None
) -> Tensor:
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32)) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~mask, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = torch.logaddexp(total, sinks[:, None, None].to(total.dtype))
    return (scores - total).exp()
