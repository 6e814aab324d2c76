"""Where the experts multiply in FP8, so do the layers' large dense matrices."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.core.assignments import Assignment
from moe_layer.core.precision import compute_dtype
from moe_layer.hf.modeling.own_routers import ROUTER_NAMES
from moe_layer.ops.fp8_linear import fp8_linear

_NARROWEST, _FEWEST_WEIGHTS = 512, 2**20  # an estimate of where FP8 starts to repay its quantising
_ALIGNMENT = 16  # which cuBLAS needs of both widths


def linears_in_fp8(layer: nn.Module) -> list[Assignment]:
    """A router stays as it is, since its rounding decides where tokens go."""
    return [
        (linear, "forward", MethodType(_forward, linear))
        for name, linear in layer.named_modules()
        if type(linear) is nn.Linear and "forward" not in vars(linear) and _suits(linear)
        if set(name.split(".")).isdisjoint(ROUTER_NAMES)
    ]


def _suits(linear: nn.Linear) -> bool:
    widths = linear.in_features, linear.out_features
    return widths[0] * widths[1] >= _FEWEST_WEIGHTS and all(n >= _NARROWEST and n % _ALIGNMENT == 0 for n in widths)


def _forward(linear: Any, x: Tensor) -> Tensor:
    if compute_dtype(x) != torch.bfloat16:  # cuBLAS scales rows for no other result
        return nn.Linear.forward(linear, x)
    y = fp8_linear(x.bfloat16(), linear.weight.bfloat16())
    return y if linear.bias is None else y + linear.bias.bfloat16()
