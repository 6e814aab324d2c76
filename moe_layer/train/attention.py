"""Attention that stays inside each document of a packed row, as an attention backend of transformers.

transformers can infer the borders from `position_ids`, but not in every family, and only by waiting for the device
and building a [S, S] mask, which rules out FlashAttention. Here the host, which packed the rows, supplies them.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

PACKED = "moe_layer_packed"


class Documents(NamedTuple):
    """Where the documents of [B, S] packed tokens lie."""

    ids: Tensor  # [B, S], equal within a document
    offsets: Tensor  # int32 [documents + 1], into the flattened tokens


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    window: Tensor | None,
    *,
    documents: Documents | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes [B, heads, S, D] and gives [B, S, heads, D]. `documents` is None when each row is one document."""
    plain = options.get("s_aux") is None and options.get("softcap") is None
    if plain and window is None:
        if documents is None:
            return sdpa_attention_forward(module, query, key, value, None, **options)
        if _flash_applies(query, value) and not options.get("dropout"):
            return _flash(query, key, value, documents, options.get("scaling")), None

    S = query.shape[2]
    allowed = torch.ones(1, 1, S, S, dtype=torch.bool, device=query.device).tril() if window is None else window
    if documents is not None:
        allowed = allowed & (documents.ids[:, None, :, None] == documents.ids[:, None, None, :])
    if plain:
        return sdpa_attention_forward(module, query, key, value, allowed, **options)
    # Sinks and soft caps exist only in the family's own function.
    eager = vars(inspect.getmodule(type(module)))["eager_attention_forward"]
    bias = query.new_zeros(allowed.shape).masked_fill(~allowed, torch.finfo(query.dtype).min)
    return eager(module, query, key, value, bias, **options)


def _flash_applies(query: Tensor, value: Tensor) -> bool:
    D = query.shape[-1]
    if not query.is_cuda or query.dtype == torch.float32 or torch.cuda.get_device_capability(query.device) < (8, 0):
        return False
    return value.shape[-1] == D and D % 8 == 0 and D <= 128


def _flash(query: Tensor, key: Tensor, value: Tensor, documents: Documents, scale: float | None) -> Tensor:
    B, heads, S, D = query.shape

    def per_token(x: Tensor) -> Tensor:
        repeated = x.transpose(1, 2)[:, :, :, None].expand(-1, -1, -1, heads // x.shape[1], -1)
        return repeated.reshape(B * S, heads, D).to(query.dtype).contiguous()

    q, k, v, offsets = per_token(query), per_token(key), per_token(value), documents.offsets
    out = varlen_attn(q, k, v, offsets, offsets, S, S, scale=scale, window_size=(-1, 0))  # (-1, 0) is causal
    assert isinstance(out, Tensor)
    return out.view(B, S, heads, D)


def _window_mask(*, kv_length: int, local_size: int | None = None, **arguments: Any) -> Tensor | None:
    """The mask of a sliding or chunked layer whose window is shorter than a row. Other layers need none.

    Padding needs none either: it ends a row, so no real token can see it.
    """
    if local_size is None or local_size >= kv_length:
        return None
    return sdpa_mask(**arguments | {"kv_length": kv_length, "attention_mask": None, "allow_is_causal_skip": False})


AttentionInterface.register(PACKED, packed_attention)
AttentionMaskInterface.register(PACKED, _window_mask)
