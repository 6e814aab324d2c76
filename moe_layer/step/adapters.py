"""Runs PEFT's fp32 adapters on a bf16 layer in bf16, as autocast would, and as the experts' adapters always do."""

from types import MethodType

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer.core.assignments import Assignment


def adapter_settings(block: nn.Module) -> list[Assignment]:
    """Without them, each adapter's GEMMs would miss the tensor cores, on a copy of its input in fp32."""
    layers = filter(_is_plain_lora_on_bf16, block.modules())
    factors = (
        each for layer in layers for name in ("lora_A", "lora_B") for each in layer.get_submodule(name).children()
    )
    return [(factor, "forward", MethodType(_forward_in_bf16, factor)) for factor in factors]


def _is_plain_lora_on_bf16(layer: nn.Module) -> bool:
    """Variants such as DoRA read the factors' weights themselves."""
    children = dict(layer.named_children())
    base = children.get("base_layer")
    is_plain = "lora_A" in children and not getattr(layer, "lora_variant", None)
    return is_plain and type(base) is nn.Linear and base.weight.dtype == torch.bfloat16


def _forward_in_bf16(linear: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x.bfloat16(), linear.weight.bfloat16(), None if linear.bias is None else linear.bias.bfloat16())
