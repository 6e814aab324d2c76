"""Attention that stays inside each document of a packed row, as an attention backend of transformers.

transformers can infer the borders from `position_ids`, but not in every family, and only by waiting for the device.
Here a model gets span starts where it asks for a mask, once for each kind of layer, and hands them on to its layers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from moe_layer.hf.internals import attention_implementation
from moe_layer.ops.attention.softmax import attend
from moe_layer.ops.attention.spans import span_starts

PACKED = "moe_layer_packed"

_position_ids: ContextVar[Tensor] = ContextVar("position_ids")


def keep_documents_apart(model: Any) -> None:
    """From now on the model runs only within `packed_rows`."""
    text = model.config.get_text_config()
    parts = [name for name in model.config.sub_configs if getattr(model.config, name) is text]
    model.set_attn_implementation(dict.fromkeys(parts, PACKED) or PACKED)  # a tower keeps its own
    if attention_implementation(text) != PACKED:
        raise ValueError(f"{type(model).__name__} does not use transformers' attention interface, which packing needs")
    for module in model.modules():
        if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
            module.attn_temperature_tuning, module.scales_by_position = False, True


@contextmanager
def packed_rows(position_ids: Tensor) -> Iterator[None]:
    """Goes around a model's forward pass, since transformers does not show `position_ids` to a backend's mask."""
    token = _position_ids.set(position_ids)
    try:
        yield
    finally:
        _position_ids.reset(token)


def _spans(*, config: Any, local_size: int | None = None, **_: Any) -> Tensor:
    """Padding needs no mask, as it is a document of its own."""
    if local_size == getattr(config, "attention_chunk_size", None):
        return span_starts(_position_ids.get(), chunk=local_size)
    return span_starts(_position_ids.get(), window=local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    s_aux: Tensor | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if getattr(module, "scales_by_position", False):
        query = _with_llama4_temperature(module, query, attention_mask)
    out = attend(query, key, value, attention_mask, scale=scaling, sinks=s_aux, softcap=softcap, dropout=dropout)
    return out.transpose(1, 2).contiguous(), None


def _with_llama4_temperature(module: Any, query: Tensor, starts: Tensor) -> Tensor:
    """transformers counts its positions from the start of the row. These layers see the whole of each document."""
    positions = torch.arange(query.shape[2], device=query.device) - starts
    temperature = ((positions + 1) // module.floor_scale).log1p() * module.attn_scale + 1
    return (query * temperature[:, None, :, None]).to(query.dtype)


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _spans)
