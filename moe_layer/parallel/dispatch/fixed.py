"""Dispatch with fixed shapes: the host never learns the routing, so a layer compiles whole and replays in a CUDA graph.

A token visits a rank at most once, so a slot of T rows for each pair of ranks holds any routing. Filling every slot
with all of the sender's tokens makes the way out an all-gather, with nothing to pack. A rank's experts ignore the ids
of the others'. The way back is an all-to-all of equal slots, which the sender sums.

`fixed_pipeline` is the fast form of this, for the fused kernels. The form here takes any experts.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from moe_layer.core.checks import FLOATS
from moe_layer.core.precision import accumulation_dtype, compute_dtype
from moe_layer.core.types import Routing
from moe_layer.dispatcher import Dispatched, DrivingDispatcher, LocalExperts
from moe_layer.nn.config import MoEConfig
from moe_layer.ops.stored_experts import StoredExperts
from moe_layer.parallel.dispatch.in_step import Call
from moe_layer.parallel.dispatch.slots import SlotExchange, exchange_of
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.parallel.wire import SlotWire


class FixedDispatcher(DrivingDispatcher):
    """One layer's dispatcher. Rank r of the wire holds the r-th equal run of the stacked experts."""

    def __init__(self, config: MoEConfig, wire: SlotWire, meter: TrafficMeter, *, layer: int = 0) -> None:
        self.meter, self.exchange = meter, SlotExchange(wire, meter, layer)
        self.ranks, self.experts_per_rank = wire.size, config.num_experts // wire.size
        self.first_expert = wire.rank * self.experts_per_rank

    def run(self, x: Tensor, routing: Routing, experts: LocalExperts) -> Dispatched:
        tokens, x = x.shape[0], x.to(compute_dtype(x))
        expert_ids = routing.expert_ids.clamp(-1, self.ranks * self.experts_per_rank).int()
        weights, slot = routing.weights.to(accumulation_dtype(x.dtype)), max(tokens, 1)
        if torch.compiler.is_compiling():
            wants = torch.is_grad_enabled(), x.requires_grad, weights.requires_grad
            expert_ids = _in_step(expert_ids, self.exchange.handle, x.dtype, *wants)
        else:
            slot, x_needs_grad, weights_need_grad = self.exchange.agree(slot, Call.of(self.exchange.layer, x, weights))
            # Another rank may want gradients that this one does not: backward must still come this way.
            x, weights = _needing_grad(x, x_needs_grad), _needing_grad(weights, weights_need_grad)
        if slot != tokens:
            padding = (0, 0, 0, slot - tokens)
            x, expert_ids, weights = F.pad(x, padding), F.pad(expert_ids, padding, value=-1), F.pad(weights, padding)

        if isinstance(experts, StoredExperts) and experts.backend_for(x) != "torch":
            from moe_layer.parallel.dispatch.fixed_pipeline import pipelined_experts  # imports Triton

            y = pipelined_experts(
                experts.checked_call(x, Routing(expert_ids, weights)), self.exchange.handle, self.ranks
            )
        else:
            y = self._through_any_experts(x, expert_ids, weights, experts)
        return Dispatched(y if slot == tokens else y[:tokens])

    def _through_any_experts(self, x: Tensor, expert_ids: Tensor, weights: Tensor, experts: LocalExperts) -> Tensor:
        handle, ranks = self.exchange.handle, self.ranks
        worst_case = ranks * x.shape[0] * min(expert_ids.shape[1], self.experts_per_rank)
        expert_ids, weights = _gather(expert_ids, handle, ranks) - self.first_expert, _gather(weights, handle, ranks)

        def on_all_tokens(x: Tensor, weights: Tensor) -> Tensor:
            return experts(_gather(x, handle, ranks), Routing(expert_ids, weights, max_pairs=worst_case))

        # Their buffers are sized for the worst case, so backward makes them again instead of keeping them.
        draws = getattr(experts, "dropout", 0) > 0
        rows = checkpoint(on_all_tokens, x, weights, use_reentrant=False, preserve_rng_state=draws)
        return _send_back(rows, handle, ranks)


def _needing_grad(tensor: Tensor, needed: bool) -> Tensor:
    return tensor.detach().requires_grad_() if needed and not tensor.requires_grad else tensor


@torch.library.custom_op("moe_layer::in_step", mutates_args=())
def _in_step(
    expert_ids: Tensor, handle: Tensor, dtype: torch.dtype, grad_enabled: bool, x_grad: bool, weights_grad: bool
) -> Tensor:
    """A compiled graph cannot adapt to the other ranks, so it only checks that they do as it does."""
    exchange = exchange_of(handle)
    flags = grad_enabled, grad_enabled and x_grad, grad_enabled and weights_grad
    exchange.require_alike(max(expert_ids.shape[0], 1), Call(exchange.layer, FLOATS.index(dtype), *flags))
    return expert_ids.clone()


@torch.library.custom_op("moe_layer::gather_slots", mutates_args=())
def _gather(rows: Tensor, handle: Tensor, ranks: int) -> Tensor:
    return exchange_of(handle).gather(rows)()


@torch.library.custom_op("moe_layer::send_slots_back", mutates_args=())
def _send_back(rows: Tensor, handle: Tensor, ranks: int) -> Tensor:
    slots = exchange_of(handle).swap(rows)().unflatten(0, (ranks, -1))
    return slots.sum(0, dtype=accumulation_dtype(rows.dtype)).to(rows.dtype)


def _keep_exchange(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.handle, ctx.ranks = inputs


_in_step.register_fake(lambda expert_ids, *_: torch.empty_like(expert_ids))
_gather.register_fake(lambda rows, handle, ranks: rows.new_empty(rows.shape[0] * ranks, rows.shape[1]))
_send_back.register_fake(lambda rows, handle, ranks: rows.new_empty(rows.shape[0] // ranks, rows.shape[1]))
_gather.register_autograd(
    lambda ctx, grad: (_send_back(grad, ctx.handle, ctx.ranks), None, None), setup_context=_keep_exchange
)
_send_back.register_autograd(
    lambda ctx, grad: (_gather(grad, ctx.handle, ctx.ranks), None, None), setup_context=_keep_exchange
)
