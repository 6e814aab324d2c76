"""`experts_implementation="moe_layer"`: our kernels under transformers' own block and router."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_layer.core.types import ExpertWeights, Projection, Routing, Weight
from moe_layer.hf.internals import apply_gate, apply_post_expert_norm
from moe_layer.hf.modeling.activations import fused_activation
from moe_layer.ops.api import fused_experts
from moe_layer.ops.unfused import UnfusedExperts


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

    unfused = UnfusedExperts(
        ExpertWeights(Projection(Weight(up), up_bias), Projection(Weight(down), down_bias)),
        functools.partial(apply_gate, experts) if experts.has_gate else experts.act_fn,
        transposed=experts.is_transposed,
        after_down=functools.partial(apply_post_expert_norm, experts) if has_norm else None,
    )
    return unfused(x, Routing(top_k_index, top_k_weights)).to(hidden_states.dtype)
