"""An fp32 parameter that lends its memory to its gradient, so that the two take 6 bytes on the GPU and not 8.

From the start of a step, the GPU holds the weight in bf16, and the host holds what else it takes to restore it. The
optimizer restores it piece by piece, and writes the updated weight over the gradient that it has just used. Between
steps the parameter is an ordinary one with no gradient, so checkpoints, exports and rebalancing know nothing of this.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from moe_layer.optim.pinned import host_zeros_like
from moe_layer.parallel.placement import local_tensor, repoint_

_ELEMENTS_AT_A_TIME = 2**24


class LentWeight(NamedTuple):
    """An fp32 weight, or some rows of one, while its memory is lent."""

    rounded: Tensor
    on_host: Tensor  # the remainder of core/remainders.py, or else the whole weight

    def rows(self, cut: slice) -> "LentWeight":
        return LentWeight(self.rounded[cut], self.on_host[cut])

    def restored(self) -> Tensor:
        """On the GPU."""
        arrived = self.on_host.to(self.rounded.device, non_blocking=True, copy=True)
        if arrived.is_floating_point():
            return arrived
        from moe_layer.kernels.remainders import join_  # imports Triton

        join_(weight := torch.empty_like(arrived, dtype=torch.float32), self.rounded, arrived)
        return weight

    def round_(self, weight: Tensor) -> Tensor:
        """Fills `rounded`, and returns what must be copied to `on_host`."""
        if self.on_host.is_floating_point():
            self.rounded.copy_(weight)
            return weight
        from moe_layer.kernels.remainders import split_  # imports Triton

        split_(weight, self.rounded, remainder := torch.empty_like(self.rounded, dtype=torch.int16))
        return remainder


class Loan:
    """For a sharded parameter that no engine gathers. Whoever changes it between steps must raise its version.

    Args:
        is_halved: without a loan, the passes would use the weight's bf16 half. Otherwise they would use torch's cast,
            which rounds a tie to even, so that no 16-bit remainder could restore it.
    """

    @torch.no_grad()
    def __init__(self, parameter: Any, *, is_halved: bool) -> None:
        self.parameter, self._memory = parameter, local_tensor(parameter).detach()
        self.rounded = torch.empty_like(self._memory, dtype=torch.bfloat16)
        self.is_out, self._host_dtype = False, torch.int16 if is_halved else torch.float32
        self._grad = DTensor.from_local(self._memory, parameter.device_mesh, parameter.placements, run_check=False)
        self._nans = self._memory.new_full((), math.nan).expand_as(self._memory)
        self._version: int | None = None  # of the parameter, when `weight` was last brought up to date

    @property
    def host_bytes(self) -> int:
        return self._memory.numel() * self._host_dtype.itemsize

    def take_host_memory(self) -> None:
        """Once the caller knows that there is room for `host_bytes`."""
        self.weight = LentWeight(self.rounded, host_zeros_like(self._memory, self._host_dtype))

    @torch.no_grad()
    def begin(self) -> None:
        """Until the optimizer's step, the parameter has a gradient, and whoever reads its values gets NaNs."""
        if self.is_out:
            return
        if self._version != self.parameter._version:
            rows = max(1, _ELEMENTS_AT_A_TIME // self._memory[0].numel())
            for cut in (slice(start, start + rows) for start in range(0, len(self._memory), rows)):
                piece = self.weight.rows(cut)
                piece.on_host.copy_(piece.round_(self._memory[cut]), non_blocking=True)
        self._memory.zero_()
        repoint_(self.parameter, self._nans)
        self.parameter.grad, self.is_out = self._grad, True

    @torch.no_grad()
    def end(self) -> None:
        """The optimizer has written the new weight to the gradient's memory, and to `weight`."""
        repoint_(self.parameter, self._memory)
        self.parameter.grad, self.is_out, self._version = None, False, self.parameter._version


def scales_exactly(factor: float) -> bool:
    """Whether a product with it is the same before and after rounding to bf16."""
    return math.frexp(factor)[0] == 0.5
