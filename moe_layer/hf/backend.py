"""`experts_implementation="moe_layer"`: our kernels under transformers' own block and router."""

from typing import Any

import torch
from torch import Tensor

from moe_layer.hf.activations import fused_activation
from moe_layer.hf.internals import apply_gate, apply_post_expert_norm
from moe_layer.ops import fused_experts
from moe_layer.sorted_rows import SortedRows


def experts_forward(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """An entry of transformers' `ExpertsInterface`. An id of `num_experts` marks an expert on another rank."""
    # Read on every call: PEFT and transformers' expert parallelism put temporaries in the parameters' place.
    up_name = "gate_up_proj" if experts.has_gate else "up_proj"
    up, down = getattr(experts, up_name), experts.down_proj
    up_bias, down_bias = (
        (getattr(experts, f"{up_name}_bias"), experts.down_proj_bias) if experts.has_bias else (None, None)
    )
    x = hidden_states if torch.is_autocast_enabled(hidden_states.device.type) else hidden_states.to(up.dtype)

    activation = fused_activation(experts)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if activation is not None and not has_norm:
        return fused_experts(
            x,
            up,
            down,
            top_k_index,
            top_k_weights,
            activation=activation.name,
            activation_limit=activation.limit,
            gate_up_bias=up_bias,
            down_bias=down_bias,
            transposed=experts.is_transposed,
            interleaved=activation.interleaved,
        ).to(hidden_states.dtype)

    batch = SortedRows(x, top_k_index, len(up))
    up, down = (up.mT, down.mT) if experts.is_transposed else (up, down)
    h = batch.project(batch.x, up, up_bias)
    y = batch.project((apply_gate(experts, h) if experts.has_gate else experts.act_fn(h)).to(h.dtype), down, down_bias)
    if has_norm:
        y = apply_post_expert_norm(experts, y, batch.expert_of_row)
    return batch.combine(y, top_k_weights).to(hidden_states.dtype)
