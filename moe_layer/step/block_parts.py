"""What `Layers` needs of a block in every pass. It is looked up once, since walking the modules is slow."""

from typing import NamedTuple

from torch import nn

from moe_layer.core.assignments import Assignment
from moe_layer.nn.adopted import load_counters
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.router_state import RouterState
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from moe_layer.parallel.dispatch.slots import SlotExchange
from moe_layer.step.activations import LayerSizes
from moe_layer.step.adapters import adapter_settings


class BlockParts(NamedTuple):
    sizes: LayerSizes
    experts: list[Experts]
    exchanges: list[SlotExchange]  # of fixed dispatch
    balanced: list[RouterState]  # of the routers that have an auxiliary loss
    adapter_settings: list[Assignment]

    @classmethod
    def of(cls, block: nn.Module) -> "BlockParts":
        stacks = [experts for _, experts in routed_experts(block)]
        return cls(
            LayerSizes.of(block),
            stacks,
            [each.dispatcher.exchange for each in stacks if isinstance(each.dispatcher, FixedDispatcher)],
            [router.state for _, router in load_counters(block) if router.config.has_aux_loss],
            adapter_settings(block),
        )
