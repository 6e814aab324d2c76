"""Attention that stays inside each document, as an attention backend of transformers.

transformers can infer the borders from `position_ids`, but not in every family, and only by waiting for the device.
Here a model gets a `Reach` where it asks for a mask, and each layer gets the span starts for it in that mask's place.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from moe_layer.core.assignments import Assignment
from moe_layer.hf.fast.documents import Reach
from moe_layer.hf.internals import ATTENTION_ATTRIBUTE
from moe_layer.ops.attention.softmax import attend
from moe_layer.parallel.context import context_of

PACKED = "moe_layer_packed"


def packed_attention_settings(module: nn.Module) -> list[Assignment]:
    """What makes `module` and its parts use this backend, and only while they are assigned."""
    configs = (vars(part).get("config") for part in module.modules())
    distinct = {id(config): config for config in configs if isinstance(config, PreTrainedConfig)}
    settings: list[Assignment] = [(config, ATTENTION_ATTRIBUTE, PACKED) for config in distinct.values()]
    for part in module.modules():
        if getattr(part, "attn_temperature_tuning", False) and not part.use_rope:
            settings += [(part, "attn_temperature_tuning", False), (part, "scales_by_position", True)]
    return settings + _context_settings(module)


def _context_settings(module: nn.Module) -> list[Assignment]:
    """Attention, recurrent layers and routers then know that they see a run of each sequence."""
    ranks = context_of(module)
    return [] if ranks is None else [(part, "context_ranks", ranks) for part in module.modules()]


def _reach(*, config: Any, local_size: int | None = None, **_: Any) -> Reach:
    is_chunked = local_size == getattr(config, "attention_chunk_size", None)
    return Reach(chunk=local_size) if is_chunked else Reach(window=local_size)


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
    if (ranks := getattr(module, "context_ranks", None)) is not None:
        ranks.require_divides(query.shape[1])
        parts = ranks.to_heads(*(x.to(value.dtype).transpose(1, 2) for x in (query, key, value)))
        query, key, value = (x.transpose(1, 2) for x in parts)
        attention_mask = attention_mask.reshape(len(query), query.shape[2])
        s_aux = None if s_aux is None else ranks.own_heads(s_aux)
    if getattr(module, "scales_by_position", False):
        query = _with_llama4_temperature(module, query, attention_mask)
    out = attend(query, key, value, attention_mask, scale=scaling, sinks=s_aux, softcap=softcap, dropout=dropout)
    out = out.transpose(1, 2)
    return (out if ranks is None else ranks.to_tokens(out)).contiguous(), None


def _with_llama4_temperature(module: Any, query: Tensor, starts: Tensor) -> Tensor:
    """transformers counts its positions from the start of the sequence. These layers see the whole of each document."""
    positions = torch.arange(query.shape[2], device=query.device) - starts
    temperature = ((positions + 1) // module.floor_scale).log1p() * module.attn_scale + 1
    return (query * temperature[:, None, :, None]).to(query.dtype)


AttentionInterface.register(PACKED, _attention)
AttentionMaskInterface.register(PACKED, _reach)
