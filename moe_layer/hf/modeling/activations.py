"""Which of the fused activations, if any, one of transformers' experts modules applies."""

from torch import nn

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


def fused_activation(experts: nn.Module) -> Activation | None:
    """None unless we know that the fused kernels compute exactly what `experts` puts between its projections."""
    act_fn = type(getattr(experts, "act_fn", None)).__name__
    if not getattr(experts, "has_gate", True):
        return Activation("relu2") if act_fn == "ReLUSquaredActivation" else None
    gate = gate_function_name(experts)
    if gate is None:
        return Activation(_GATED[act_fn]) if act_fn in _GATED else None
    if gate == "GptOssExperts._apply_gate" and experts.alpha == CLAMPED_SWIGLU_SLOPE:
        return Activation("clamped_swiglu", experts.limit, interleaved=True)  # type: ignore[arg-type]
    return None
