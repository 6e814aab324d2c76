"""One description of a model's adapters, ours and PEFT's alike, for saving, loading and merging them."""

from typing import NamedTuple

from torch import nn

from moe_layer.lora.peft_layers import adapted_linears
from moe_layer.nn.experts import Experts

_FACTORS = {"gate_up_proj": "up", "down_proj": "down"}


class Update(NamedTuple):
    """A weight's scale · B · A."""

    a: str  # the state-dict key of A, [rank, in] or [E, rank, in]
    b: str  # and of B, [out, rank] or [E, out, rank]
    rank: int
    scale: float
    transposed: bool = False  # the weight is [E, in, out]


def find_updates(model: nn.Module) -> dict[str, Update]:
    """By the key that the weight has in the model without adapters. Empty unless the experts have an adapter."""
    updates = {}
    for name, experts in model.named_modules():
        if isinstance(experts, Experts) and (lora := experts.lora) is not None:
            for weight, stem in _FACTORS.items():
                a, b = (f"{name}.lora.{stem}_{factor}" for factor in "ab")
                scale = lora.alpha / lora.rank
                updates[f"{name}.{weight}"] = Update(a, b, lora.rank, scale, experts.config.transposed)
    if updates:
        for name, layer, adapter in adapted_linears(model):
            a, b = (f"{name}.lora_{factor}.{adapter}.weight" for factor in "AB")
            updates[f"{name}.weight"] = Update(a, b, layer.r[adapter], layer.scaling[adapter])
    return updates


def factor_keys(updates: dict[str, Update]) -> list[str]:
    return [key for update in updates.values() for key in (update.a, update.b)]
