"""Reads a stock block as a `MoEConfig`, and refuses one that our layer would not compute exactly."""

from typing import Any

from torch import nn

from moe_layer.core.checks import FLOATS
from moe_layer.core.types import Activation
from moe_layer.hf.modeling.activations import fused_activation
from moe_layer.hf.modeling.experts import has_post_expert_norm, is_fused, is_on_interface
from moe_layer.hf.modeling.families import Family

_BACKEND_REMEDY = 'load the model with experts_implementation="moe_layer" instead of swapping it'
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


def experts_fields(name: str, experts: Any) -> dict[str, Any]:
    """The fields that the experts module settles, and that no override can change."""
    _check_untouched(name, experts)
    _check_experts(name, experts)
    if not is_fused(experts) and not is_on_interface(experts):
        raise ValueError(
            f"cannot swap {name}: we do not fuse the activation of {type(experts).__name__} as configured, and it is "
            "not on transformers' experts interface, through which we would call its own"
        )
    gated = getattr(experts, "has_gate", True)
    activation = fused_activation(experts) or Activation("swiglu" if gated else "relu2")
    return {
        "expert_bias": getattr(experts, "down_proj_bias", None) is not None,
        "interleaved": gated and not getattr(experts, "is_concatenated", True),
        "activation": activation.name,
        "activation_limit": activation.limit,
    }


def _sizes(experts: Any, transposed: bool) -> dict[str, Any]:
    E, H, I = (experts.down_proj.mT if transposed else experts.down_proj).shape
    return {"num_experts": E, "hidden_size": H, "intermediate_size": I, "transposed": transposed}


def adopted_fields(name: str, block: nn.Module, experts: Any) -> dict[str, Any]:
    """The same for experts that stay under their own router. Without `top_k` if we find none."""
    fields = experts_fields(name, experts) | _sizes(experts, experts.is_transposed)
    # A router's own number comes first, since a config may hold one for each layer.
    stated = [getattr(module, "top_k", None) for module in (block, *block.children())]
    stated += [getattr(experts.config, attribute, None) for attribute in _TOP_K_NAMES]
    top_k = next((number for number in stated if isinstance(number, int)), None)
    return fields if top_k is None else fields | {"top_k": top_k}


def stored_fields(name: str, block: Any, family: Family) -> dict[str, Any]:
    """The same for a block that has an entry."""
    _check_children(name, block, family)
    router, experts = getattr(block, family.router), block.experts
    for module in (block, router):
        _check_untouched(name, module)
    fields = experts_fields(name, experts)
    _check_router(name, router, family)

    shared_size = 0
    if family.shared_expert is not None:
        linears = [m for m in getattr(block, family.shared_expert).modules() if isinstance(m, nn.Linear)]
        shared_size = linears[-1].in_features if linears else 0
    return {
        **fields,
        **_sizes(experts, family.fixed.get("transposed", getattr(experts, "is_transposed", False))),
        "router_bias": getattr(router, "bias", None) is not None,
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
    children = {name for name, child in block.named_children() if not isinstance(child, nn.Identity)}
    found = children | _own_tensors(block).keys()
    if found != expected:
        raise ValueError(f"cannot swap {name}: its family has {sorted(map(str, expected))}, and it has {sorted(found)}")


def _check_untouched(name: str, module: nn.Module) -> None:
    if hasattr(module, "get_base_layer"):
        raise ValueError(f"cannot swap {name}, which already has adapters: call hf.swap before get_peft_model")
    if "forward" in vars(module):
        raise ValueError(
            f"cannot swap {name}: something has replaced its forward, which would bypass our layer (a device_map over "
            f"several devices, hub kernels or transformers' own parallelism); {_BACKEND_REMEDY}"
        )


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
    matrices = {"gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"}
    biased = matrices | {f"{matrix}_bias" for matrix in matrices}
    # What is left over may belong to a norm after each expert, which runs as it is.
    found = set(tensors) & biased if has_post_expert_norm(experts) else set(tensors)
    if found not in (matrices, biased):
        raise ValueError(
            f"cannot swap {name}: its experts should hold {sorted(matrices)}, with biases for both or neither, "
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
