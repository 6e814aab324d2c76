"""A router's state: the statistics of the step in progress, and the scale of its auxiliary gradient.

Both change outside the data flow that autograd and torch.compile see. One op, `record`, is their only door into it.
"""

import itertools
import warnings
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from moe_layer.core.autograd_state import in_backward, in_function_forward

_STATES: "weakref.WeakValueDictionary[int, RouterState]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_PATIENCE = 256  # micro-batches without update_balance; more than any usual accumulation


class Totals(NamedTuple):
    """Sums over micro-batches, packed so that adding one is two launches."""

    counts: Tensor  # int64: each expert's load, then real tokens and dropped pairs
    sums: Tensor  # fp32, each over tokens: load-balancing loss, z-loss, entropy


class RouterState:
    """Not a module's buffers: DDP would overwrite those with rank 0's, and `.to(dtype)` would round them."""

    def __init__(self, needs_updates: bool) -> None:
        self.needs_updates = needs_updates
        self.group: dist.ProcessGroup | None = None  # the ranks that train this router, if not all
        self.current: Totals | None = None
        self.last_step: Totals | None = None
        self.load_seen: Tensor | None = None  # [E], int64: the ended steps' loads, for `rebalance`
        self.micro_batches = 0
        self._aux_scale: Tensor | None = None
        self._aux_scale_used = False
        number = next(_NUMBERS)
        _STATES[number] = self
        # A tensor, because an int would make torch.compile build one graph per layer.
        self.handle = torch.tensor(number, device="cpu")

    def __reduce__(self) -> tuple[type["RouterState"], tuple[bool]]:
        return RouterState, (self.needs_updates,)  # a copied model keeps its own state

    def add(self, totals: Totals) -> None:
        if self.current is None:
            self.current = Totals(totals.counts.clone(), totals.sums.clone())
        else:
            if self.current.counts.device != totals.counts.device:
                self.current = Totals(*(total.to(totals.counts.device) for total in self.current))
            self.current.counts.add_(totals.counts)
            self.current.sums.add_(totals.sums)
        self.micro_batches += 1
        if self.needs_updates and self.micro_batches == _PATIENCE:
            warnings.warn(
                f"{_PATIENCE} micro-batches ran without moe_layer.update_balance(model). Call it after each "
                "optimizer step, or bias_update_rate and global-batch balancing do nothing",
                stacklevel=2,
            )

    def count_drops(self, pairs: Tensor) -> None:
        if self.current is not None and _counts(torch.is_grad_enabled()):
            self.current.counts[-1] += pairs

    def close_step(self, totals: Totals) -> None:
        self.last_step, load = totals, totals.counts[:-2]
        self.load_seen = load.clone() if self.load_seen is None else self.load_seen.to(load.device) + load
        self.micro_batches = 0
        for total in self.current or ():
            total.zero_()  # in place, for captured CUDA graphs

    def offer_aux_scale(self, scale: Tensor) -> None:
        """Of nested `with_aux_loss` calls the outermost counts: its backward runs first."""
        if self._aux_scale is None or self._aux_scale_used:
            self._aux_scale, self._aux_scale_used = scale, False

    def forget_aux_scale(self) -> None:
        self._aux_scale = None

    def use_aux_scale(self) -> Tensor:
        if self._aux_scale is None:
            raise RuntimeError(
                "this layer has an auxiliary loss, but cannot know its scale: call "
                "`loss = moe_layer.with_aux_loss(loss, model)` before scaling the loss and calling backward"
            )
        self._aux_scale_used = True
        return self._aux_scale


def _counts(grad_enabled: bool) -> bool:
    """A training forward counts once: not under no_grad, and not when checkpointing repeats it."""
    return (grad_enabled or in_function_forward()) and not in_backward()


def record(state: RouterState, weights: Tensor, aux_loss: Tensor | None, totals: Totals) -> Tensor:
    """Adds a micro-batch's `totals`, and returns `weights` with `aux_loss` tied to their backward."""
    return _record(weights, aux_loss, totals.counts, totals.sums, state.handle, torch.is_grad_enabled())


@torch.library.custom_op("moe_layer::record", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _record(
    weights: Tensor, aux_loss: Tensor | None, counts: Tensor, sums: Tensor, handle: Tensor, grad_enabled: bool
) -> Tensor:
    if _counts(grad_enabled):
        _STATES[int(handle)].add(Totals(counts, sums))
    return weights.clone()


@torch.library.custom_op("moe_layer::aux_scale", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _aux_scale(grad_weights: Tensor, handle: Tensor) -> Tensor:
    """Takes `grad_weights` so that a compiler cannot move it into forward."""
    return _STATES[int(handle)].use_aux_scale().to(grad_weights, copy=True)


def _keep_handle(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.handle = inputs[4]
    if not torch.compiler.is_compiling() and type(ctx.handle) is Tensor:
        ctx.state = _STATES[int(ctx.handle)]  # the graph may outlive the layer


def _record_backward(ctx: Any, grad_weights: Tensor) -> tuple[Tensor | None, ...]:
    grad_aux = _aux_scale(grad_weights, ctx.handle) if ctx.needs_input_grad[1] else None
    return grad_weights, grad_aux, None, None, None, None


_record.register_fake(lambda weights, *_: torch.empty_like(weights))
_record.register_autograd(_record_backward, setup_context=_keep_handle)
_aux_scale.register_fake(lambda grad_weights, handle: grad_weights.new_empty(()))
