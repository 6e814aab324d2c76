"""The arithmetic that a token costs, and the most that a GPU can do."""

import re
from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.core.types import PLAIN, Activation
from moe_layer.nn.experts import routed_experts

_SOFTMAX_ATTENTION = ("attention", "full_attention", "sliding_attention", "chunked_attention")  # of `layer_types`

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
    """Six for each weight that a token meets, or four if it is frozen, since it then gets no gradient.

    Recomputation and the embedding's look-up are not counted; a head tied to the embedding is.
    """
    met: dict[Tensor, float] = {}  # how many weights of an expert parameter a token meets
    for _, experts in routed_experts(model):
        config = experts.config
        # Right whether a parameter holds all experts or only this rank's.
        met |= {parameter: config.top_k * parameter.shape[1:].numel() for parameter in experts.parameters()}
        if experts.weight_format != PLAIN:  # bytes, which are not one for each weight, and their scales
            met |= {parameter: 0 for name, parameter in experts.named_parameters() if name.endswith("_scales")}
            met[experts.down_proj] = config.top_k * config.hidden_size * config.intermediate_size
            met[experts.gate_up_proj] = met[experts.down_proj] * (2 if Activation(config.activation).gated else 1)
    return sum(
        met.get(parameter, parameter.numel()) * (6 if parameter.requires_grad else 4)
        for module in model.modules()
        if not isinstance(module, nn.Embedding)
        for parameter in module.parameters(recurse=False)
    )


class AttentionFlops:
    """The scores and their weighted sums, for the keys that each token sees: those of its own document, up to itself.

    They have no weights, so LoRA saves nothing here. A model with no transformers config counts as having none.
    """

    def __init__(self, model: nn.Module) -> None:
        config: Any = getattr(model, "config", None)
        self._per_key: Counter[str] = Counter()  # summed over the layers of each kind
        if not hasattr(config, "get_text_config"):
            return
        config = config.get_text_config()
        by_layer = getattr(config, "per_layer_config", None) or [config] * config.num_hidden_layers
        self._window, self._chunk = (getattr(by_layer[0], k, None) for k in ("sliding_window", "attention_chunk_size"))
        every_layer = ["sliding_attention" if self._window else "full_attention"] * config.num_hidden_layers
        for kind, layer in zip(getattr(config, "layer_types", None) or every_layer, by_layer, strict=False):
            self._per_key[kind] += _flops_per_key(layer)

    def of(self, position_ids: Tensor, real: Tensor) -> Tensor:
        """Returns the FLOPs of both passes for the tokens that `real` marks, without waiting for their device."""
        total = position_ids.new_zeros((), dtype=torch.int64)
        for kind, flops in self._per_key.items():
            if kind in _SOFTMAX_ATTENTION:
                total += flops * (self._keys_seen(kind, position_ids) * real).sum()
        return total

    def _keys_seen(self, kind: str, position_ids: Tensor) -> Tensor:
        if kind == "sliding_attention" and self._window:
            return (position_ids + 1).clamp(max=self._window)
        if kind == "chunked_attention" and self._chunk:
            return position_ids % self._chunk + 1
        return position_ids + 1


def _flops_per_key(layer: Any) -> int:
    heads = layer.num_attention_heads
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    key_width = layer.qk_nope_head_dim + layer.qk_rope_head_dim if hasattr(layer, "qk_nope_head_dim") else width
    return 6 * heads * (key_width + (getattr(layer, "v_head_dim", None) or width))
