"""What moves rows between the ranks that share one set of experts."""

from collections.abc import Callable
from typing import Protocol

import torch.distributed as dist
from torch import Tensor

Arrival = Callable[[], Tensor]
"""Returns what was received. On a GPU it makes the stream wait, not the host."""


class Wire(Protocol):
    rank: int
    size: int

    def share(self, values: Tensor) -> Arrival:
        """Starts giving every rank a table of all ranks' `values`, one row each."""

    def exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        """Starts sending the next send[r] rows to each rank r, and taking receive[r] rows from it."""


class GroupWire:
    """A process group's all-to-all: NCCL on GPUs, gloo on CPUs."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()

    def share(self, values: Tensor) -> Arrival:
        return self.exchange(values.expand(self.size, -1), [1] * self.size, [1] * self.size)

    def exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        received = rows.new_empty(sum(receive), rows.shape[1])
        work = dist.all_to_all_single(received, rows.contiguous(), receive, send, self.group, async_op=True)

        def arrival() -> Tensor:
            work.wait()
            return received

        return arrival
