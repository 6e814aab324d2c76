"""One description of a model's adapters, ours and PEFT's alike, for saving, loading and merging them."""

from typing import NamedTuple

from torch import Tensor, nn

from moe_layer.lora.peft_layers import adapted_layers
from moe_layer.nn.experts import Experts
from moe_layer.nn.lora import ExpertLora, RouterLora


class Factors(NamedTuple):
    """The values of a weight's scale · B · A."""

    a: Tensor  # [rank, in] or [E, rank, in]
    b: Tensor  # [out, rank] or [E, out, rank]
    scale: float

    @property
    def rank(self) -> int:
        return self.b.shape[-1]


class Update(NamedTuple):
    """Where a model holds a weight's scale · B · A."""

    a: str  # the state-dict key of A, [rank, in] or [E, rank, in]
    b: str  # and of B, [out, rank] or [E, out, rank]
    rank: int
    scale: float
    transposed: bool = False  # the weight is [E, in, out], or an embedding

    @property
    def starts_at_zero(self) -> str:
        """The key of the factor that is zero until it trains."""
        return self.a if ".lora_embedding_A." in self.a else self.b


def find_updates(model: nn.Module) -> dict[str, Update]:
    """Every plain LoRA of the model, by the key that its weight has in the model without adapters."""
    updates = {}
    for name, experts in model.named_modules():
        if isinstance(experts, Experts) and (lora := experts.lora) is not None:
            for weight, stem in zip(experts.matrix_names, ("up", "down"), strict=True):
                a, b = (f"{name}.lora.{stem}_{factor}" for factor in "ab")
                scale = lora.alpha / lora.rank
                updates[f"{name}.{weight}"] = Update(a, b, lora.rank, scale, experts.config.transposed)
    for name, module in model.named_modules():
        if isinstance(module, RouterLora):
            key = f"{name.removesuffix('lora')}weight"
            updates[key] = Update(f"{name}.a", f"{name}.b", module.rank, module.alpha / module.rank)
    for name, layer, adapter in adapted_layers(model):
        embeds = isinstance(layer.base_layer, nn.Embedding)
        a, b = (f"{name}.lora_embedding_{f}.{adapter}" if embeds else f"{name}.lora_{f}.{adapter}.weight" for f in "AB")
        updates[f"{name}.weight"] = Update(a, b, layer.r[adapter], layer.scaling[adapter], embeds)
    return updates


def has_own_adapters(model: nn.Module) -> bool:
    """Whether experts or routers have adapters, of which PEFT knows nothing."""
    return any(isinstance(module, ExpertLora | RouterLora) for module in model.modules())


def factor_keys(updates: dict[str, Update]) -> list[str]:
    return [key for update in updates.values() for key in (update.a, update.b)]
