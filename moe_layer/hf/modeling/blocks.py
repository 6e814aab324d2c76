"""Our layer in the body of transformers' block.

A swap creates no module. It gives the block, its router and its experts new classes that put ours in front of the
stock ones. Parameters, names, hooks and `isinstance` checks, on which transformers' recording of router logits and
its initialisation rest, all stay as they were.
"""

from typing import Any

import torch
from torch import Tensor

from moe_layer.core.checks import INDICES
from moe_layer.core.types import Routing
from moe_layer.hf.modeling.experts import take_over
from moe_layer.hf.modeling.families import Family
from moe_layer.hf.modeling.mixing import mix_in
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.layer import MoELayer
from moe_layer.nn.router import Router


class SwappedRouter(Router):
    """Returns a tuple, as transformers' routers do: logits [T, E], weights and expert ids."""

    logits_index: int  # some families put the logits elsewhere, in exchange for what is there

    def forward(self, x: Tensor, mask: Tensor | None = None, expert_ids: Tensor | None = None) -> Any:
        logits = self.logits(x)
        routing = self.route(logits, mask, expert_ids)
        return self.reorder(logits.reshape(-1, logits.shape[-1]), routing.weights, routing.expert_ids)

    def reorder(self, *outputs: Tensor) -> tuple[Tensor, ...]:
        """Between our order and the family's; it is its own inverse."""
        order = {0: self.logits_index, self.logits_index: 0}
        return tuple(outputs[order.get(place, place)] for place in range(3))


class SwappedBlock(MoELayer):
    """A `MoELayer` that keeps its family's child names and return type."""

    family: Family
    input_jitter: float

    def forward(self, x: Tensor, mask: Tensor | None = None, routing: Routing | Tensor | None = None) -> Any:
        mask = self._lent_mask(x) if mask is None else mask
        if self.training and self.input_jitter > 0:
            x = x * torch.empty_like(x).uniform_(1 - self.input_jitter, 1 + self.input_jitter)

        x = self._masked(x, mask)
        routing, logits = self._route_with_logits(x, mask, routing)
        y = self._through_experts(x, routing)
        y = y.reshape(-1, y.shape[-1]) if self.family.flattens else y
        if self.family.also_returns is None:
            return y
        return y, routing.weights.to(x.dtype) if self.family.also_returns == "weights" else logits

    def _route_with_logits(
        self, x: Tensor, mask: Tensor | None, given: Routing | Tensor | None
    ) -> tuple[Routing, Tensor | None]:
        if isinstance(given, Routing):
            logits = self.bare_router.logits(x).flatten(0, -2) if self.family.also_returns == "logits" else None
            return self._route(x, mask, given), logits
        given = None if given is None else self._per_token("routing", given, x, INDICES).long()
        logits, weights, expert_ids = self.bare_router.reorder(*self.router(x, mask, given))
        return Routing(expert_ids, weights), logits

    @property
    def bare_router(self) -> SwappedRouter:
        """The router itself, also when an adapter wraps it."""
        router: Any = getattr(self, self.family.router)
        return router if isinstance(router, Router) else router.get_base_layer()  # type: ignore[return-value]

    def _shared_output(self, tokens: Tensor) -> Tensor | None:
        family = self.family
        if family.shared_expert is None:
            return None
        y = getattr(self, family.shared_expert)(tokens)
        return (
            y if family.shared_expert_gate is None else y * getattr(self, family.shared_expert_gate)(tokens).sigmoid()
        )


def swap_block(block: Any, family: Family, config: MoEConfig, logits_index: int, input_jitter: float) -> None:
    """Turns a stock block into a `SwappedBlock`, in place."""
    router = getattr(block, family.router)
    mix_in(SwappedRouter, router, selection_bias=family.selection_bias)
    router.selection_bias_key = family.selection_bias or Router.selection_bias_key
    router.logits_index = logits_index
    if not config.router_bias:
        router.bias = None
    router.configure(config)

    take_over(block.experts, config, adopted=False)

    mix_in(SwappedBlock, block, router=family.router, shared_expert=family.shared_expert)
    block.config, block.family, block.input_jitter = config, family, input_jitter
    if family.shared_expert is None:
        block.shared_expert = None
