"""Holds fp32 experts as bf16 weights and their remainders for the length of a step, so that no pass casts them.

The two halves take the place of the fp32 numbers in the parameter's own memory, and are joined again, exactly, before
the step returns. Optimizers, checkpoints, exports and rebalancing therefore never see them.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.core.assignments import assigned
from moe_layer.core.types import GradDestination
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.parallel.placement import local_tensor, repoint_
from moe_layer.step.in_place import adds_in_place, gradient_destination

# Splitting and joining move 32 bytes for each weight, and the casts of one micro-batch 12.
LEAST_MICRO_BATCHES = 3


class HalvedExperts:
    def __init__(self, model: nn.Module) -> None:
        self._stacks = [experts for _, experts in routed_experts(model)]
        self._halves: dict[Tensor, _Halves] = {}

    def pays_for(self, micro_batches: int) -> bool:
        """A graph that was captured with the halves can be replayed only with them."""
        return micro_batches >= LEAST_MICRO_BATCHES

    @contextmanager
    def holding(self, micro_batches: int) -> Iterator[list[nn.Parameter]]:
        """Yields the fp32 parameters. The modules hold bf16 ones meanwhile, as under FSDP2, which hand gradients on."""
        stacks = list(filter(can_be_halved, self._stacks)) if self.pays_for(micro_batches) else []
        with ExitStack() as stack:
            parameters = {getattr(experts, name): None for experts in stacks for name in experts.matrix_names}
            self._halves = {parameter: self._halves_of(parameter) for parameter in parameters}
            stand_ins = {parameter: halves.stand_in for parameter, halves in self._halves.items()}
            for experts in stacks:
                stack.enter_context(standing_in(experts, stand_ins))
            if parameters:
                # It lasts as long as the block, so that the halves can be joined even when memory has run out.
                largest = max((halves.rounded for halves in self._halves.values()), key=Tensor.numel)
                scratch = largest.new_empty(largest.numel(), dtype=torch.float32)
                for halves in self._halves.values():  # a tied matrix once
                    stack.enter_context(halves.split(scratch))
            yield list(parameters)

    def _halves_of(self, parameter: Tensor) -> "_Halves":
        known = self._halves.get(parameter)
        return known if known is not None and known.is_current() else _Halves(parameter)


@torch.no_grad()
def stand_in_for(parameter: Any, rounded: Tensor) -> nn.Parameter:
    """A parameter of this rank's bf16 values, sharded like the fp32 one, to which it hands its gradient on."""
    stand_in = nn.Parameter(DTensor.from_local(rounded, parameter.device_mesh, parameter.placements, run_check=False))
    vars(stand_in)["stands_in_for"] = parameter
    stand_in.register_post_accumulate_grad_hook(_hand_gradient_on)
    return stand_in


@contextmanager
def standing_in(experts: Experts, stand_ins: Mapping[Tensor, nn.Parameter]) -> Iterator[None]:
    """Within the block, the experts and their adapters hold the `stand_ins` of those parameters that have one."""
    replaced = [
        (module, name, parameter)
        for module in experts.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if parameter in stand_ins
    ]
    masters: dict[str, tuple[Tensor, GradDestination]] = {
        name: (local_tensor(stand_ins[parameter]).detach(), gradient_destination(experts, parameter))
        for module, name, parameter in replaced
        if module is experts
    }
    for module, name, parameter in replaced:
        module._parameters[name] = stand_ins[parameter]
    try:
        with assigned([(experts, "masters", masters)] if masters else []):
            yield
    finally:
        for module, name, parameter in replaced:
            module._parameters[name] = parameter


def whole_parameter(parameter: Tensor) -> Tensor:
    """The fp32 parameter for which this one stands in, or else itself."""
    return getattr(parameter, "stands_in_for", parameter)


def can_be_halved(experts: Any) -> bool:
    """FP8 experts are never cast: their copies are quantised straight from the fp32 weights."""
    return adds_in_place(experts) and experts.placement.dtype == torch.bfloat16 and not experts.config.fp8


class _Halves:
    """One parameter's memory, seen in both ways."""

    @torch.no_grad()
    def __init__(self, parameter: Any) -> None:
        self._parameter, self._whole = parameter, parameter.to_local().detach()
        self.rounded, self._remainders = _as_halves(self._whole)
        self._nans = self._whole.new_full((), math.nan).expand_as(self._whole)
        self.stand_in = stand_in_for(parameter, self.rounded)

    @torch.no_grad()
    def is_current(self) -> bool:
        return self._parameter.to_local().data_ptr() == self._whole.data_ptr()

    @contextmanager
    def split(self, scratch: Tensor) -> Iterator[None]:
        """Whoever has kept the fp32 parameter and reads it meanwhile gets NaNs, and never the shuffled halves."""
        from moe_layer.kernels import remainders  # imports Triton

        copy = scratch[: self._whole.numel()].view_as(self._whole)
        remainders.split_(copy.copy_(self._whole), self.rounded, self._remainders)
        try:
            repoint_(self._parameter, self._nans)
            yield
        finally:
            copy.view(torch.int32).copy_(self._whole.view(torch.int32))
            remainders.join_(self._whole, *_as_halves(copy))
            repoint_(self._parameter, self._whole)


def _as_halves(memory: Tensor) -> tuple[Tensor, Tensor]:
    first, second = memory.view(-1).view(torch.int16).view(2, *memory.shape).unbind()
    return first.view(torch.bfloat16), second


@torch.no_grad()
def _hand_gradient_on(stand_in: Any) -> None:
    """For what autograd brings, such as a penalty on the weights. The experts' GEMMs add theirs in place."""
    stand_in.stands_in_for.grad.to_local().add_(stand_in.grad.to_local())
    stand_in.grad = None
