"""Reads a stock block as a `MoEConfig`, and refuses one that our layer would not compute exactly."""

from typing import Any

from torch import nn

from moe_layer.core.checks import FLOATS
from moe_layer.hf.modeling.activations import fused_activation
from moe_layer.hf.modeling.families import Family

_BACKEND_REMEDY = 'load the model with experts_implementation="moe_layer" instead of swapping it'
_EXPERT_MATRICES = {"gate_up_proj", "down_proj"}
_EXPERT_BIASES = {"gate_up_proj_bias", "down_proj_bias"}


def stored_fields(name: str, block: Any, family: Family) -> dict[str, Any]:
    """The fields that the block's tensors and modules settle, and that no override can change."""
    _check_children(name, block, family)
    router, experts = getattr(block, family.router), block.experts
    _check_experts(name, experts)
    _check_router(name, router, family)
    if any("forward" in vars(module) for module in (block, router, experts)):
        raise ValueError(
            f"cannot swap {name}: something has replaced its forward, which would bypass our layer (a device_map over "
            f"several devices, hub kernels or transformers' own parallelism); {_BACKEND_REMEDY}"
        )
    activation = fused_activation(experts)
    if activation is None or getattr(experts, "has_post_expert_norm", False):
        what = "a norm after each expert" if activation else f"the activation of {type(experts).__name__}"
        raise ValueError(
            f"cannot swap {name}: our fused layer does not implement {what} as configured; {_BACKEND_REMEDY}"
        )

    transposed = family.fixed.get("transposed", getattr(experts, "is_transposed", False))
    shared_size = 0
    if family.shared_expert is not None:
        linears = [m for m in getattr(block, family.shared_expert).modules() if isinstance(m, nn.Linear)]
        shared_size = linears[-1].in_features if linears else 0
    return {
        "num_experts": router.weight.shape[0],
        "hidden_size": router.weight.shape[1],
        "intermediate_size": experts.down_proj.shape[1 if transposed else 2],
        "router_bias": getattr(router, "bias", None) is not None,
        "expert_bias": getattr(experts, "down_proj_bias", None) is not None,
        "transposed": transposed,
        "interleaved": activation.interleaved,
        "activation": activation.name,
        "activation_limit": activation.limit,
        "shared_intermediate_size": shared_size,
        "shared_expert_gate": family.shared_expert_gate is not None and shared_size > 0,
        **({"selection_bias": True} if family.selection_bias else {}),
    }


def routing_fields(name: str, block: Any, family: Family, model_config: Any) -> dict[str, Any]:
    """The fields that the family and the model's config settle."""
    if model_config is None and not family.options and hasattr(getattr(block, family.router), "top_k"):
        return {**family.fixed, "top_k": getattr(block, family.router).top_k}  # a block on its own
    for attribute in family.config_attributes.values():
        if not hasattr(model_config, attribute):
            raise ValueError(f"cannot swap {name}: its family reads config.{attribute}, which is not there")
    return {**family.fixed, **{key: getattr(model_config, attr) for key, attr in family.config_attributes.items()}}


def _check_children(name: str, block: nn.Module, family: Family) -> None:
    expected = {family.router, "experts", family.shared_expert, family.shared_expert_gate} - {None}
    found = {child for child, _ in block.named_children()} | _own_tensors(block).keys()
    if found != expected:
        raise ValueError(f"cannot swap {name}: its family has {sorted(map(str, expected))}, and it has {sorted(found)}")
    for module in (block, getattr(block, family.router), block.experts):
        if hasattr(module, "get_base_layer"):
            raise ValueError(f"cannot swap {name}, which already has adapters: call hf.swap before get_peft_model")


def _check_router(name: str, router: nn.Module, family: Family) -> None:
    expected = {"weight", family.selection_bias or "weight"}
    tensors = router.state_dict(keep_vars=True)
    if tensors.keys() - {"bias"} != expected:
        raise ValueError(f"cannot swap {name}: its router should hold {sorted(expected)}, and holds {sorted(tensors)}")
    if family.selection_bias and family.selection_bias not in dict(router.named_buffers()):
        raise ValueError(f"cannot swap {name}: its selection bias {family.selection_bias} is not a buffer")
    _check_plain(name, {"the router's weight": tensors["weight"]})


def _check_experts(name: str, experts: nn.Module) -> None:
    tensors = experts.state_dict(keep_vars=True)
    if any(word in key for key in tensors for word in ("scale", "blocks", "qweight", "absmax")):
        raise _quantised(name, f"{type(experts).__name__} holds {sorted(tensors)}")
    _check_plain(name, tensors)
    if set(tensors) not in (_EXPERT_MATRICES, _EXPERT_MATRICES | _EXPERT_BIASES):
        raise ValueError(
            f"cannot swap {name}: its experts should hold {sorted(_EXPERT_MATRICES)}, with biases for both or neither, "
            f"and {type(experts).__name__} holds {sorted(tensors)[:6]} (they may be quantised); {_BACKEND_REMEDY}"
        )


def _check_plain(name: str, tensors: dict[str, Any]) -> None:
    for key, tensor in tensors.items():
        if hasattr(tensor, "device_mesh"):
            raise ValueError(f"cannot swap {name}, which is already sharded: call hf.swap first")
        if tensor.dtype not in FLOATS or type(tensor) is not nn.Parameter:
            raise _quantised(name, f"{key} is a {type(tensor).__name__} of {tensor.dtype}")


def _quantised(name: str, evidence: str) -> ValueError:
    return ValueError(
        f"cannot swap {name}: it is quantised ({evidence}), and our layer trains plain floating-point weights. "
        "Load the model dequantised, for instance with dequantize=True in its quantization_config"
    )


def _own_tensors(module: nn.Module) -> dict[str, Any]:
    return {**dict(module.named_parameters(recurse=False)), **dict(module.named_buffers(recurse=False))}
