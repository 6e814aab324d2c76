"""What moves rows between the ranks that share one set of experts."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # renamed in torch 2.13

Arrival = Callable[[], Tensor]
"""Returns what was received. On a GPU it makes the stream wait, not the host."""


class Wire(Protocol):
    rank: int
    size: int

    def share(self, values: Tensor) -> Arrival:
        """Starts giving every rank a table of all ranks' `values`, one row each."""

    def exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        """Starts sending the next send[r] rows to each rank r, and taking receive[r] rows from it."""


class SlotWire(Protocol):
    """What fixed dispatch needs: collectives whose sizes follow from shapes."""

    rank: int
    size: int
    sms: int  # that a collective holds while it runs, and that GEMMs beside it must leave free

    def gather(self, rows: Tensor) -> Arrival:
        """Starts giving every rank all ranks' `rows`, one after the other."""

    def swap(self, slots: Tensor) -> Arrival:
        """Starts sending the r-th equal run of rows to each rank r, and taking as many from it."""

    def between_hosts(self, values: list[int]) -> list[list[int]]:
        """Every rank's `values`, with no part for the devices."""


class GroupWire:
    """A process group's collectives: NCCL on GPUs, gloo on CPUs. `hosts` is a group of the same ranks on the CPU."""

    def __init__(self, group: dist.ProcessGroup, hosts: dist.ProcessGroup | None = None, sms: int = 0) -> None:
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.hosts, self.sms = hosts or group, sms

    def share(self, values: Tensor) -> Arrival:
        return self.exchange(values.expand(self.size, -1), [1] * self.size, [1] * self.size)

    def exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        received = rows.new_empty(sum(receive), rows.shape[1])
        work = dist.all_to_all_single(received, rows.contiguous(), receive, send, self.group, async_op=True)
        return _after(work, received)

    def gather(self, rows: Tensor) -> Arrival:
        received = rows.new_empty(self.size * rows.shape[0], rows.shape[1])
        as_bytes = received.view(torch.uint8), rows.contiguous().view(torch.uint8)  # gloo has no FP8
        return _after(_all_gather(*as_bytes, self.group, async_op=True), received)

    def swap(self, slots: Tensor) -> Arrival:
        received = slots.new_empty(slots.shape)
        return _after(dist.all_to_all_single(received, slots.contiguous(), group=self.group, async_op=True), received)

    def between_hosts(self, values: list[int]) -> list[list[int]]:
        table = torch.empty(self.size, len(values), dtype=torch.int64, device="cpu")
        _all_gather(table, torch.tensor([values], dtype=torch.int64, device="cpu"), self.hosts)
        return table.tolist()


def _after(work: Any, received: Tensor) -> Arrival:
    def arrival() -> Tensor:
        work.wait()
        return received

    return arrival
