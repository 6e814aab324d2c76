"""A model with adapters, seen as the plain model whose weights are W + scale · B · A."""

import functools
from typing import Any

from torch import Tensor, nn

from moe_layer.core.boxes import Box, Fetch
from moe_layer.core.precision import accumulation_dtype
from moe_layer.hf.weights.stored.pieces import tied_keys
from moe_layer.lora.peft_layers import plain_key
from moe_layer.lora.updates import factor_keys, find_updates


def breaks_a_tie(model: Any) -> bool:
    """Whether merging makes the embedding and the head, which were one matrix, differ."""
    updates = find_updates(model)
    return any(plain_key(key) in updates for keys in tied_keys(model) for key in keys)


def merged(model: nn.Module, tensors: dict[str, Tensor], fetch: Fetch) -> tuple[dict[str, Tensor], Fetch]:
    """Takes and returns meta tensors by key, with their `Fetch`. Only the box that is asked for is ever merged.

    A merged weight is in fp32, since 16 bits would round most of a small update away.
    """
    if not (updates := find_updates(model)):
        return tensors, fetch
    factors = set(factor_keys(updates))
    own_key = {plain_key(key): key for key in tensors if key not in factors}

    @functools.lru_cache(2)
    def factor(key: str) -> Tensor:
        return fetch(key, Box.whole(tensors[key].shape))

    def fetch_merged(key: str, box: Box) -> Tensor:
        values = fetch(own_key[key], box)
        if (update := updates.get(key)) is None:
            return values
        a, b = factor(update.a), factor(update.b)
        if values.numel() == 0:  # this rank only sends
            return values
        *experts, rows, columns = box.slices
        left, right = (a.mT, b.mT) if update.transposed else (b, a)
        dtype = accumulation_dtype(values.dtype)
        left, right = left[tuple(experts)][..., rows, :], right[tuple(experts)][..., columns]
        return values + update.scale * left.to(dtype) @ right.to(dtype)

    plain = {key: tensors[own] for key, own in own_key.items()}
    return plain | {key: plain[key].to(accumulation_dtype(plain[key].dtype)) for key in updates}, fetch_merged
