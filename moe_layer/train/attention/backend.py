"""Attention that stays inside each document of a packed row, as an attention backend of transformers.

transformers can infer the borders from `position_ids`, but not in every family, and only by waiting for the device.
Here a model gets `Spans` where it asks for a mask, once for each kind of layer, and hands them on to its layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from moe_layer.train.attention.softmax import attend
from moe_layer.train.attention.spans import Spans, spans_of

PACKED = "moe_layer_packed"

_position_ids: ContextVar[Tensor] = ContextVar("position_ids")


def keep_documents_apart(model: Any) -> None:
    """From now on the model runs only within `packed_rows`."""
    model.set_attn_implementation(PACKED)
    if model.config.get_text_config()._attn_implementation != PACKED:
        raise ValueError(f"{type(model).__name__} does not use transformers' attention interface, which packing needs")


@contextmanager
def packed_rows(position_ids: Tensor) -> Iterator[None]:
    """Goes around a model's forward pass, since transformers does not show `position_ids` to a backend's mask."""
    token = _position_ids.set(position_ids)
    try:
        yield
    finally:
        _position_ids.reset(token)


def _spans(*, config: Any, local_size: int | None = None, **_: Any) -> Spans:
    """Padding needs no mask, as it is a document of its own."""
    if local_size == getattr(config, "attention_chunk_size", None):
        return spans_of(_position_ids.get(), chunk=local_size)
    return spans_of(_position_ids.get(), window=local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Spans,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    out = attend(query, key, value, attention_mask, scale=scaling, sinks=s_aux, softcap=softcap, dropout=dropout)
    return out.transpose(1, 2).contiguous(), None


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _spans)
