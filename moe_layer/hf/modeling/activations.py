"""Which of the fused activations, if any, one of transformers' experts modules applies."""

import math
from typing import Any

import torch.nn.functional as F

from moe_layer.core.types import CLAMPED_SWIGLU_SLOPE, Activation
from moe_layer.hf.internals import gate_function_name

# By the exact class of `act_fn`: a subclass may compute anything.
_GATED = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
}
_UNGATED = {
    "ReLUSquaredActivation": "relu2",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
# By the class that replaces the usual `act_fn(gate) * up`, which may leave out `act_fn` if it is always SiLU.
_CLAMPED = {
    "GptOssExperts": "clamped_swiglu",
    "OpenAIPrivacyFilterExperts": "clamped_swiglu",
    "MiniMaxM3VLExperts": "clamped_swiglu",
    "DeepseekV4Experts": "preclamped_swiglu",
    "Glm5NextTextExperts": "preclamped_swiglu",
    "HYV4Experts": "preclamped_swiglu",
    "HYV4VLExperts": "preclamped_swiglu",
    "BailingHybridExperts": "postclamped_swiglu",
    "Step3p7Experts": "postclamped_swiglu",
}
_USUAL_IN_FP32 = ("BeamExperts",)  # as the kernels compute every activation


def fused_activation(experts: Any) -> Activation | None:
    """None unless we know that the fused kernels compute exactly what `experts` puts between its projections."""
    act_fn = getattr(experts, "act_fn", None)
    if not getattr(experts, "has_gate", True):
        ungated = _UNGATED.get(type(act_fn).__name__)
        return None if ungated is None else Activation(ungated)
    usual = "swiglu" if act_fn is F.silu else _GATED.get(type(act_fn).__name__)
    gate = gate_function_name(experts)
    owner = None if gate is None else gate.removesuffix("._apply_gate")
    if owner is None or owner in _USUAL_IN_FP32:
        return None if usual is None else Activation(usual)
    if owner in _CLAMPED and (act_fn is None or usual == "swiglu"):
        return _clamped(experts, _CLAMPED[owner])
    return None


def _clamped(experts: Any, name: str) -> Activation | None:
    limit = experts.swiglu_limit if hasattr(experts, "swiglu_limit") else experts.limit
    if name == "clamped_swiglu":
        slope = experts.swiglu_alpha if hasattr(experts, "swiglu_alpha") else experts.alpha
        if slope != CLAMPED_SWIGLU_SLOPE:
            return None
    elif limit is None or limit == math.inf:
        return Activation("swiglu")
    if limit is None or not 0 < limit < math.inf:
        return None
    return Activation(name, float(limit), interleaved=not getattr(experts, "is_concatenated", True))
