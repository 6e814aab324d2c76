"""Softmax attention within spans. Queries, keys and values are [B, heads, S, D], and so is the result.

Keys and values may have fewer heads than queries, and values another width. A sink is one more logit for each head,
whose value is zero.
"""

from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.ops.attention import dense, flex
from moe_layer.ops.attention.spans import span_starts


def packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    position_ids: Tensor,
    window: int | None = None,
    sinks: Tensor | None = None,
    *,
    scale: float | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Causal attention that stays inside each document of a packed row.

    Args:
        q: queries, [B, heads, S, D].
        k: keys, [B, kv_heads, S, D]. `kv_heads` divides `heads`.
        v: values, [B, kv_heads, S, Dv].
        position_ids: integers, [B, S], or [1, S] or [S] for all rows. A document goes on while they rise by one.
        window: how many keys a query sees at most, its own included.
        sinks: [heads], one more logit in each softmax, whose value is zero.
        scale: multiplies the scores. By default it is 1 / sqrt(D).
        softcap: the scaled scores become `softcap * tanh(scores / softcap)`.

    Returns:
        [B, heads, S, Dv], in the dtype of `v`.
    """
    _check_shapes(q, k, v, sinks)
    B, _, S, _ = q.shape
    if position_ids.is_floating_point() or position_ids.shape not in ((B, S), (1, S), (S,)):
        got = f"{position_ids.dtype} of shape {tuple(position_ids.shape)}"
        raise ValueError(f"position_ids must be integers of shape [B, S] = {(B, S)}, got {got}")
    if window is not None and window < 1:
        raise ValueError(f"window must be at least 1, or None, got {window}")
    if softcap is not None and softcap <= 0:
        raise ValueError(f"softcap must be positive, or None, got {softcap}")
    starts = span_starts(position_ids.to(q.device).expand(B, S), window=window)
    return attend(q, k, v, starts, scale=scale, sinks=sinks, softcap=softcap)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Query q sees the keys from `starts[q]` to q. If there are none, its result and its gradients are zero."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast, rotary embeddings leave them in fp32
    if not dropout and scale > 0 and _has_hopper_kernels(query, value):
        from moe_layer.ops.attention import hopper  # it imports Triton

        return hopper.attend(query, key, value, starts, scale, sinks, softcap)
    if dropout or not _has_flex_kernels(query):
        return dense.attend(query, key, value, starts, scale, sinks, softcap, dropout)
    return flex.attend(query, key, value, starts, scale, sinks, softcap)


def _has_hopper_kernels(query: Tensor, value: Tensor) -> bool:
    """TMA needs rows of whole 16 bytes, and shared memory holds a tile of queries with up to 512 columns."""
    fits = all(width % 8 == 0 and width <= 512 for width in (query.shape[3], value.shape[3]))
    return fits and query.numel() > 0 and resolve_backend("auto", query.device, query.dtype) == "hopper"


def _has_flex_kernels(query: Tensor) -> bool:
    return query.is_cuda and query.itemsize <= 4


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> None:
    fits = q.ndim == k.ndim == v.ndim == 4 and k.shape[:3] == v.shape[:3]
    if not fits or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]) or q.shape[1] % k.shape[1]:
        raise ValueError(
            "q, k and v must be [B, heads, S, D], [B, kv_heads, S, D] and [B, kv_heads, S, Dv], where kv_heads divides "
            f"heads, got {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        )
    if sinks is not None and sinks.shape != (q.shape[1],):
        raise ValueError(f"sinks must have one logit for each of the {q.shape[1]} heads, got {tuple(sinks.shape)}")
