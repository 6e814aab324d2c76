"""Balancing for a family that keeps its own router: our losses on its logits, and our updates of its selection bias."""

from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.hf.modeling.gemma_router import QuickGemmaRouter
from moe_layer.hf.modeling.mixing import mix_in
from moe_layer.nn.adopted import AdoptedExperts, BiasPlace
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.counting import balances_global_batch

ROUTER_NAMES = ("gate", "router")
_BIAS_NAMES = ("e_score_correction_bias", "expert_bias")
# transformers' routers return their logits first. These return probabilities, and a child has the logits.
_CHILD_WITH_LOGITS = {"Gemma4TextRouter": "proj", "DiffusionGemmaTextRouter": "proj"}


class _LendsLogits(nn.Module):
    """Goes in front of the class that makes a router's logits, and hands them to the experts that run next."""

    moe_experts: tuple[AdoptedExperts]  # in a tuple, so that they are not its child

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*args, **kwargs)
        self.moe_experts[0].lent_logits = outputs if isinstance(outputs, Tensor) else outputs[0]
        return outputs

    def reset_parameters(self) -> None:
        getattr(super(), "reset_parameters", lambda: None)()
        if (load := getattr(self, "global_load", None)) is not None:
            load.zero_()


def routes_by_table(block: nn.Module) -> bool:
    """Such a router looks its experts up by the token's id, and nothing can change its choice."""
    return type(_router_of(block)).__name__.endswith("HashRouter")


def obstacle_to_balancing(block: nn.Module, config: MoEConfig) -> str | None:
    name = type(block).__name__
    if config.has_aux_loss and _router_of(block) is None:
        return f"a balancing loss needs the router's logits, and {name} has no child named gate or router"
    if config.aux_loss_weight > 0 and config.aux_loss_scope == "sequence":
        return f"aux_loss_scope='sequence' needs our router, and {name} keeps its own"
    if (config.bias_update_rate > 0 or config.selection_bias) and _bias_of(block, config) is None:
        return f"bias_update_rate needs a selection bias, and the router of {name} has no buffer for one"
    return None


def connect_router(block: nn.Module, experts: Any) -> None:
    """`experts` have been adopted. The router goes on choosing as it did."""
    config, router = experts.config, _router_of(block)
    if router is not None and hasattr(router, "per_expert_scale"):
        mix_in(QuickGemmaRouter, router)
    if config.has_aux_loss:
        assert router is not None
        source = router.get_submodule(_CHILD_WITH_LOGITS.get(type(router).__name__, ""))
        mix_in(_LendsLogits, source)
        source.moe_experts, experts.logits_source = (experts,), (source,)  # type: ignore[assignment]
        if balances_global_batch(config):
            zeros = torch.zeros(config.num_experts, dtype=torch.int64, device=experts.down_proj.device)
            source.register_buffer("global_load", zeros)
    if config.bias_update_rate > 0 and (place := _bias_of(block, config)) is not None:
        experts.bias_place = place
        setattr(place.module, place.buffer_name, getattr(*place).float())


def _router_of(block: nn.Module) -> nn.Module | None:
    return next((child for name, child in block.named_children() if name in ROUTER_NAMES), None)


def _bias_of(block: nn.Module, config: MoEConfig) -> BiasPlace | None:
    for module in filter(None, (_router_of(block), block)):
        for name, buffer in module.named_buffers(recurse=False):
            if name in _BIAS_NAMES and buffer.shape == (config.num_experts,):
                return BiasPlace(module, name)
    return None
