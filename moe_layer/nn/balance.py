"""The training loop's side of load balancing: the auxiliary gradient's scale, the step's end, the statistics."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from moe_layer.core.autograd_state import after_backward
from moe_layer.core.checks import FLOATS, require, require_tensor
from moe_layer.nn.adopted import load_counters
from moe_layer.nn.counting import LoadCounter
from moe_layer.nn.router_state import RouterState, Totals

_noted_calls: ContextVar[list[None] | None] = ContextVar("noted_calls", default=None)


@dataclass(frozen=True, eq=False)
class RoutingStats:
    """One layer's routing over a step, on all ranks. Every value is a tensor on the layer's device.

    The two losses and the entropy are zero under a router that is not ours, whose logits we do not see.
    """

    load: Tensor  # [E]: pairs that chose each expert, dropped ones included
    tokens: Tensor
    dropped: Tensor  # pairs
    load_loss: Tensor  # unweighted; 1 when balanced
    z_loss: Tensor  # unweighted
    entropy: Tensor  # of a token's normalised scores, in nats

    @property
    def imbalance(self) -> Tensor:
        """The busiest expert's load over the mean."""
        return self.load.max() * self.load.numel() / self.load.sum().clamp(min=1)

    @property
    def dead_experts(self) -> Tensor:
        return (self.load == 0).sum()


def with_aux_loss(loss: Tensor, model: nn.Module, *, weight: float | Tensor = 1.0) -> Tensor:
    """Returns `loss` unchanged. Its backward also trains the layers' load-balancing losses and z-losses.

    They get the gradient that reaches the result, times `weight`, and so follow loss scaling and division by the
    accumulation steps. If `loss` is already this micro-batch's share of a larger mean, pass that share as `weight`.
    """
    require_tensor("loss", loss, (), FLOATS)
    if isinstance(weight, Tensor):
        require(weight.numel() == 1, "weight", "a single number", weight.shape)
        weight = weight.detach().reshape(())
    else:
        require(isinstance(weight, int | float) and 0 <= weight < math.inf, "weight", "finite, not negative", weight)
    states = [router.state for router in _routers(model).values() if router.config.has_aux_loss]
    for state in states:
        state.forget_aux_scale()  # left by a backward that raised
    if not torch.compiler.is_compiling() and (calls := _noted_calls.get()) is not None:
        calls.append(None)
    return _HandOverScale.apply(loss, states, weight) if states else loss


@contextmanager
def noting_aux_loss() -> Iterator[list[None]]:
    """The list gets an entry for each call of `with_aux_loss` within the block."""
    calls: list[None] = []
    token = _noted_calls.set(calls)
    try:
        yield calls
    finally:
        _noted_calls.reset(token)


class _HandOverScale(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, states: list[RouterState], weight: float | Tensor) -> Tensor:
        ctx.states, ctx.weight = states, weight
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        scale = grad.to(torch.promote_types(grad.dtype, torch.float32)) * ctx.weight
        for state in ctx.states:
            state.offer_aux_scale(scale)
            after_backward(state.forget_aux_scale)
        return grad, None, None


@torch.no_grad()
def update_balance(model: nn.Module, *, group: "dist.ProcessGroup | None" = None) -> None:
    """Ends a step: sums the loads over ranks, moves the selection bias and starts counting afresh.

    Call it on every rank of `group` after each optimizer step. By default those are the ranks of the mesh that
    `parallelize` was given, or else all ranks. It never waits for the device.
    """
    routers = list(_routers(model).values())
    group = routers[0].state.group if group is None else group
    for router, totals in zip(routers, _sum_over_ranks([_current(router) for router in routers], group), strict=True):
        router.state.close_step(totals)
        load = totals.counts[:-2]
        if router.selection_bias is not None and router.config.bias_update_rate > 0:
            # Against the mean, in integers: loads of 1000 and 1001 must not look alike.
            direction = torch.sign(load.sum() - load * load.numel())
            router.selection_bias.add_(direction, alpha=router.config.bias_update_rate)
        if router.global_load is not None:
            router.global_load.copy_(torch.where(load.sum() > 0, load, router.global_load))


def routing_stats(model: nn.Module) -> dict[str, RoutingStats]:
    """Each layer's statistics by name, for the step that `update_balance` last ended.

    Before its first call, they cover this rank's training forwards so far.
    """
    stats = {}
    for name, router in _routers(model).items():
        counts, sums = router.state.last_step or Totals(*(total.clone() for total in _current(router)))
        tokens, dropped = counts[-2:]
        stats[name] = RoutingStats(counts[:-2], tokens, dropped, *(sums / tokens.clamp(min=1)))
    return stats


def router_states(model: nn.Module) -> dict[str, RouterState]:
    return {name: router.state for name, router in _routers(model).items()}


def _routers(model: nn.Module) -> dict[str, LoadCounter]:
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    routers = dict(load_counters(model))
    require(bool(routers), "model", "a module that holds a MoELayer", type(model).__name__)
    return routers


def _current(router: LoadCounter) -> Totals:
    device = router.counting_device
    return router.state.current or Totals(
        torch.zeros(router.config.num_experts + 2, dtype=torch.int64, device=device),
        torch.zeros(3, dtype=torch.float32, device=device),
    )


def _sum_over_ranks(totals: list[Totals], group: "dist.ProcessGroup | None") -> list[Totals]:
    """Copies of `totals`, summed in one collective. float64 holds the counts exactly."""
    parts = [part for layer in totals for part in layer]
    packed = torch.cat([part.to(parts[0].device, torch.float64) for part in parts])
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        dist.all_reduce(packed, group=group)
    summed = [piece.to(part) for piece, part in zip(packed.split([len(p) for p in parts]), parts, strict=True)]
    return [Totals(*layer) for layer in zip(summed[0::2], summed[1::2], strict=True)]
