"""What an optimizer knows of each parameter, beyond its values."""

import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.parallel.placement import local_part


def local(tensor: Tensor) -> Tensor:
    """This rank's part. Call it without gradients."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass
class Member:
    """A parameter that an optimizer holds."""

    name: str
    parameter: Tensor
    experts: Experts | None = None  # if the parameter is stacked over them
    _run_starts: tuple[Any, Tensor] | None = field(default=None, repr=False)  # with what they depend on

    def local_grad(self) -> Tensor:
        assert self.parameter.grad is not None
        return local(self.parameter.grad)

    def run_starts(self) -> Tensor:
        """Numbers the elements by the parameter's name and their place in the whole of it, as `Shard` describes.

        An element therefore has the same number in every layout, and wherever its expert has moved to.
        """
        table = None if self.experts is None else self.experts.slot_of_expert
        key = self.parameter.device, None if table is None else table._version
        if self._run_starts is None or self._run_starts[0] != key:
            self._run_starts = key, self._number_runs(table)
        return self._run_starts[1]

    def _number_runs(self, slot_of_expert: Tensor | None) -> Tensor:
        shape, (part, region) = self.parameter.shape, local_part(self.parameter)
        last_cut = max((axis for axis, size in enumerate(part.shape) if size != shape[axis]), default=0)
        outer_axes = max(last_cut, slot_of_expert is not None)  # a run lies within one index of each of these
        inner_start = sum(region[axis].start * math.prod(shape[axis + 1 :]) for axis in range(outer_axes, len(shape)))
        starts = torch.full((1,), zlib.crc32(self.name.encode()) + inner_start, device=part.device)
        for axis in range(outer_axes):
            moved = axis == 0 and slot_of_expert is not None
            indices = slot_of_expert.argsort() if moved else torch.arange(shape[axis], device=part.device)  # type: ignore[union-attr]
            starts = (starts[:, None] + indices[region[axis]] * math.prod(shape[axis + 1 :])).flatten()
        return starts


def members_of(model: nn.Module) -> dict[Tensor, Member]:
    stacks = {parameter: experts for _, experts in routed_experts(model) for parameter in experts.parameters()}
    return {parameter: Member(name, parameter, stacks.get(parameter)) for name, parameter in model.named_parameters()}
