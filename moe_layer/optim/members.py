"""What an optimizer knows of each parameter, beyond its values."""

import math
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.optim.loans import LentWeight, Loan
from moe_layer.optim.roles import Blocks, roles_of
from moe_layer.parallel.placement import local_part

PIECE_BYTES = 256 * 2**20


def local(tensor: Tensor) -> Tensor:
    """This rank's part. Call it without gradients."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@dataclass
class Member:
    """A parameter that an optimizer holds."""

    name: str
    parameter: Tensor
    experts: Experts | None = None  # if the parameter is stacked over them
    blocks: Blocks = field(default_factory=Blocks)
    loan: Loan | None = None
    _run_starts: tuple[Any, Tensor] | None = field(default=None, repr=False)  # with what they depend on

    def part(self, state: dict[str, Tensor]) -> "Part":
        assert self.parameter.grad is not None
        local_state = {key: local(tensor) for key, tensor in state.items()}
        lent = self.loan.weight if self.loan is not None and self.loan.is_out else None
        return Part(self, local(self.parameter), local(self.parameter.grad), local_state, lent=lent)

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


class Part(NamedTuple):
    """What a rule updates: this rank's part of a parameter, or some indices of that part's first axis."""

    member: Member
    weight: Tensor
    grad: Tensor
    state: dict[str, Tensor]
    rows: tuple[int, int] | None = None  # of a piece: where it starts, and how many rows the rank has in all
    lent: LentWeight | None = None  # holds the values of `weight`, whose own memory is then that of `grad`

    @property
    def state_itemsize(self) -> int:
        return sum(tensor.itemsize for key, tensor in self.state.items() if key != "step")

    def pieces(self, state_bytes: int | None = None) -> list["Part"]:
        """Runs of rows with at most so much state. Each counts the step, so all but one get a copy of it."""
        row_bytes = self.state_itemsize * max(1, math.prod(self.weight.shape[1:]))
        rows = max(1, (PIECE_BYTES if state_bytes is None else state_bytes) // row_bytes)
        if rows >= len(self.weight):
            return [self]
        step, pieces = self.state["step"], []
        for start in range(0, len(self.weight), rows):
            cut = slice(start, start + rows)
            state = {key: tensor[cut] for key, tensor in self.state.items() if key != "step"}
            state["step"] = step if start == 0 else step.clone()
            place, lent = (start, len(self.weight)), self.lent and self.lent.rows(cut)
            pieces.append(Part(self.member, self.weight[cut], self.grad[cut], state, place, lent))
        return pieces

    def run_starts(self) -> Tensor:
        starts = self.member.run_starts()
        if self.rows is None:
            return starts
        first, rows = self.rows
        if len(starts) < rows:  # the rank's whole part is one run
            return starts + first * self.weight[0].numel()
        return starts.view(rows, -1)[first : first + len(self.weight)].flatten()


def members_of(model: nn.Module) -> dict[Tensor, Member]:
    stacks = {parameter: experts for _, experts in routed_experts(model) for parameter in experts.parameters()}
    roles = roles_of(model)
    return {
        parameter: Member(name, parameter, stacks.get(parameter), roles[parameter].blocks)
        for name, parameter in model.named_parameters()
    }
