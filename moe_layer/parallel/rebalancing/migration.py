"""Moves experts to other slots, with all that belongs to them, and back before anyone reads or loads them.

Everything that saves or loads goes through the `state_dict` or `load_state_dict` of the model or of an optimizer. A
hook on each first puts the experts back in order, so that no reader needs to know of the table.
"""

import functools
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from moe_layer.core.checks import require
from moe_layer.core.private_api import private_api_of
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.parallel.placement import SlicePlacement, as_global, local_part
from moe_layer.parallel.rebalancing.row_exchange import move_rows

_MOVED: WeakKeyDictionary[Experts, list[Optimizer]] = WeakKeyDictionary()  # with the optimizers that follow them
_HOOKED: WeakSet[Optimizer] = WeakSet()

Stack = tuple[AbstractContextManager[Tensor], DTensor]  # lends this rank's rows; and how the rows are sharded


def table_of(experts: Experts) -> Tensor:
    """`slot_of_expert`, made if need be. It only changes in place, so compiled code and CUDA graphs follow it."""
    if experts.slot_of_expert is None:
        with torch.inference_mode(False):  # or training could not change it
            experts.slot_of_expert = torch.arange(experts.config.num_experts, device=experts.down_proj.device)
        # The hooks come with the table, since one that came with a move would have the layer compiled again.
        experts.register_state_dict_pre_hook(restore_order)
        experts.register_load_state_dict_pre_hook(restore_order)
        experts.register_forward_hook(_refuse_a_move_before_backward)
    return experts.slot_of_expert


def is_in_order(experts: Experts) -> bool:
    """Known without asking the device."""
    return experts not in _MOVED


@torch.no_grad()
def move_experts(experts: Experts, slots: list[int], optimizers: Iterable[Optimizer] = ()) -> None:
    """Makes `slots` the table. Call it on every rank. If something cannot move, it raises and nothing has."""
    table = table_of(experts)
    require(sorted(slots) == [*range(len(table))], "slot_of_expert", f"a permutation of 0 to {len(table) - 1}", slots)
    # Reading the table waits for the GPU, and so for an update that is still writing state in host memory.
    moves = {old: new for old, new in zip(table.tolist(), slots, strict=True) if old != new}
    if not moves:
        return
    optimizers = list(dict.fromkeys([*_MOVED.get(experts, ()), *optimizers]))
    for lender, layout in stacks_of(experts, optimizers):
        with lender as local:
            move_rows(local, layout, moves)
    table.copy_(torch.tensor(slots, device="cpu"))
    torch.autograd.graph.increment_version(list(experts.parameters()))  # for whoever keeps copies of them
    experts.forget_fp8_copies()
    if slots == sorted(slots):
        del _MOVED[experts]
    else:
        _MOVED[experts] = optimizers
        _hook(optimizers)


def restore_order(model: nn.Module, *hook_arguments: Any) -> None:
    """Puts expert e back in row e, with its gradient and optimizer state. Call it on every rank."""
    for _, experts in routed_experts(model):
        if not is_in_order(experts):
            move_experts(experts, list(range(experts.config.num_experts)))


def stacks_of(experts: Experts, optimizers: list[Optimizer]) -> list[Stack]:
    """Every tensor with a row for each expert: weights, biases, adapters, codes, scales, gradients, optimizer state."""
    for unit in experts.modules():
        if isinstance(unit, FSDPModule):
            unit.reshard()
            if _has_unreduced_gradients(unit):
                raise RuntimeError(
                    "experts cannot move while FSDP2 holds gradients that it has not reduced: call rebalance, and "
                    "state_dict() after it, between steps"
                )
    stacks: list[Stack] = []
    for name, tensor in (*experts.named_parameters(), *experts.named_buffers()):
        layout = as_global(experts, tensor)
        if not isinstance(layout, DTensor):
            continue  # a buffer that every rank has whole
        stacks += [(nullcontext(local_part(each)[0]), layout) for each in (tensor, tensor.grad) if each is not None]
        for optimizer in optimizers:
            stacks += _state_stacks(name, optimizer.state.get(tensor, {}), layout)
        if isinstance(experts.placement, SlicePlacement) and tensor.requires_grad:
            stacks += [(lender, layout) for lender in experts.placement.partitioned_state(tensor)]
    return stacks


def _state_stacks(name: str, state: dict[str, Any], layout: DTensor) -> Iterator[Stack]:
    for key, value in state.items():
        if isinstance(value, int | float | None) or (isinstance(value, Tensor) and value.ndim == 0):
            continue  # such as the step, which is every expert's
        if isinstance(value, DTensor) and len(value) == len(layout):
            yield nullcontext(local_part(value)[0]), value
        elif type(value) is Tensor and len(value) == len(local_part(layout)[0]):
            yield nullcontext(value), layout
        else:
            found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(
                f"the optimizer's state {key!r} for the experts' {name} cannot move with them: it must be a tensor "
                f"whose first axis is the experts, got {found}"
            )


@private_api_of("torch")
def _has_unreduced_gradients(unit: Any) -> bool:
    """After `set_requires_gradient_sync(False)`. FSDP2 has no public way to ask."""
    group = unit._get_fsdp_state()._fsdp_param_group
    for each in group.fsdp_params if group else ():
        gathered = getattr(each, "_unsharded_param", None)
        if each.unsharded_accumulated_grad is not None or (gathered is not None and gathered.grad is not None):
            return True
    return False


def _hook(optimizers: list[Optimizer]) -> None:
    _follow_new_optimizers()
    for optimizer in optimizers:
        if optimizer not in _HOOKED:
            optimizer.register_state_dict_pre_hook(_restore_its_experts)
            optimizer.register_load_state_dict_pre_hook(_restore_its_experts)
    _HOOKED.update(optimizers)


def _restore_its_experts(optimizer: Optimizer, *_: Any) -> None:
    for experts in [experts for experts, optimizers in _MOVED.items() if optimizer in optimizers]:
        restore_order(experts)


@functools.cache
def _follow_new_optimizers() -> None:
    """One that first steps the experts after a move builds its state in their present order, and must go back too."""

    def follow(optimizer: Optimizer, *_: Any) -> None:
        if strangers := [experts for experts, optimizers in _MOVED.items() if optimizer not in optimizers]:
            held = parameters_of([optimizer])
            for experts in strangers:
                if not held.isdisjoint(experts.parameters()):
                    _MOVED[experts].append(optimizer)
                    _hook([optimizer])

    register_optimizer_step_pre_hook(follow)


def parameters_of(optimizers: list[Optimizer]) -> set[Tensor]:
    return {parameter for each in optimizers for group in each.param_groups for parameter in group["params"]}


def _refuse_a_move_before_backward(experts: Any, _: Any, y: Tensor) -> None:
    """Backward would add each gradient to the row that its expert has left."""
    if torch.compiler.is_compiling() or not y.requires_grad:
        return
    table = experts.slot_of_expert
    version = table._version

    def check(_: Tensor) -> None:
        if table._version != version:
            raise RuntimeError(
                "the experts moved between a forward and its backward: call rebalance, and state_dict() after it, "
                "between steps"
            )

    y.register_hook(check)
