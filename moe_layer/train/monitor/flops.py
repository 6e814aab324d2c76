"""The arithmetic that a token costs, and the most that a GPU can do."""

import re

import torch
from torch import nn

from moe_layer.nn.layer import moe_layers

# Dense bf16 TFLOP/s, from the makers' data sheets. The first pattern that the GPU's name holds is used.
_PEAKS = (
    (r"H[12]00 NVL", 835.0),
    (r"H[18]00 PCIe", 756.0),
    (r"G?H200|H[18]00", 989.0),
    (r"GB200", 2500.0),
    (r"B200", 2250.0),
    (r"A[18]00", 312.0),
    (r"L40S", 362.0),
    (r"MI300X|MI325X", 1307.0),
)


def peak_tflops(gpu: str, dtype: torch.dtype) -> float | None:
    """None for an unknown GPU, for a slice of one, and for fp32, whose peak depends on TF32."""
    if dtype not in (torch.bfloat16, torch.float16) or "MIG" in gpu:
        return None
    return next((peak for pattern, peak in _PEAKS if re.search(rf"\b({pattern})\b", gpu)), None)


def flops_per_token(model: nn.Module) -> float:
    """Six for each parameter that a token meets, or four if it is frozen.

    Attention scores, recomputation and the embedding's look-up are not counted; a head tied to the embedding is.
    """
    layers = [layer for _, layer in moe_layers(model)]
    # Right whether a parameter holds all experts or only this rank's.
    share = {id(p): layer.config.top_k / p.shape[0] for layer in layers for p in layer.experts.parameters()}
    return sum(
        parameter.numel() * share.get(id(parameter), 1) * (6 if parameter.requires_grad else 4)
        for module in model.modules()
        if not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False)
    )
