"""Stand-ins for peers that have this rank's batch, each with the ranks rotated: what is sent also arrives.

Rank 0 then gets as many rows and pairs as in a real group. With a `Link`, every transfer takes the time of its bytes.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from moe_layer.bench.forced_routing import crowded, crowding
from moe_layer.bench.link_rates import Collective
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.context import context_of
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from moe_layer.parallel.wire import Arrival


class Link(Protocol):
    sms: int

    def carry(self, source: Tensor, target: Tensor, sent_bytes: int, collective: Collective) -> Arrival: ...


class MirrorWire:
    """For counted dispatch. Without a link nothing is copied."""

    rank = 0

    def __init__(self, size: int, device: torch.device, link: Link | None = None) -> None:
        self.size, self._link = size, link
        ranks = torch.arange(size, device=device)
        rotated = (ranks[:, None] + ranks) % size
        self._count_columns = torch.cat([rotated, rotated + size], 1)

    def share(self, values: Tensor) -> Arrival:
        table = torch.cat([values[self._count_columns], values[2 * self.size :].expand(self.size, -1)], 1)
        return lambda: table

    def exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        if self._link is None:
            return lambda: rows
        return self._link.carry(rows, rows.new_empty(rows.shape), rows[send[0] :].nbytes, "all-to-all")


class MirrorSlots:
    """For fixed dispatch. Without a link, a gather is a local copy, made only once for rows of the `constants`."""

    rank = 0
    takers: Tensor | None = None  # [peers, tokens, K]: what `crowding` gives, to send rank 0 more than its share

    def __init__(
        self, size: int, experts: int, top_k: int, link: Link | None = None, constants: Sequence[Tensor] = ()
    ) -> None:
        self.size, self.sms = size, 0 if link is None else link.sms
        self._held, self._top_k, self._link = experts // size, top_k, link
        self._constants = {tensor.untyped_storage().data_ptr() for tensor in constants}
        self._gathered: dict[tuple[int, int], Tensor] = {}

    def gather(self, rows: Tensor) -> Arrival:
        if rows.dtype == torch.int32:  # routing, which starts with the ids
            shifts = torch.arange(0, self.size * self._held, self._held, dtype=rows.dtype, device=rows.device)
            routing = rows.repeat(self.size, 1, 1)
            routing[..., : self._top_k] -= shifts[:, None, None]
            if self.takers is not None:
                peers = routing[1:, :, : self._top_k]
                peers.copy_(crowded(peers, self.takers[:, : len(rows)], self._held))
            return self._delivered(routing.flatten(0, 1))
        if self._link is not None:
            return self._link.carry(
                rows, rows.new_empty(self.size * len(rows), rows.shape[1]), self._sent(rows), "all-gather"
            )
        if rows.untyped_storage().data_ptr() not in self._constants:
            return self._delivered(_filled(rows.new_empty(self.size * len(rows), rows.shape[1]), rows))
        if (key := (rows.data_ptr(), len(rows))) not in self._gathered:
            self._gathered[key] = rows.repeat(self.size, 1)
        return self._delivered(self._gathered[key].detach())

    def swap(self, slots: Tensor) -> Arrival:
        return self._delivered(slots, "all-to-all")

    def between_hosts(self, values: list[int]) -> list[list[int]]:
        return [values] * self.size

    def _delivered(self, slots: Tensor, collective: Collective = "all-gather") -> Arrival:
        if self._link is None:
            return lambda: slots
        return self._link.carry(slots, slots.new_empty(slots.shape), self._sent(slots) // self.size, collective)

    def _sent(self, slot: Tensor) -> int:
        return slot.nbytes * (self.size - 1)


class MirrorContext:
    """For context parallelism. Every peer's run of a sequence is a copy of this rank's."""

    def __init__(self, link: Link | None) -> None:
        self._link = link

    def swap(self, slots: Tensor) -> Arrival:
        arrived = slots.new_empty(slots.shape)
        if self._link is None:
            return lambda: arrived.copy_(slots)
        return self._link.carry(slots, arrived, slots[1:].nbytes, "all-to-all")


class _MirrorCollective:
    """FSDP2's all-gather or reduce-scatter. It calls them on streams of their own."""

    def __init__(self, link: Link | None) -> None:
        self._link = link

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *args: Any, **kwargs: Any) -> None:
        shard = input_tensor[: len(output_tensor)]
        # An all-gather's input is the start of its output.
        rest = output_tensor[len(shard) :] if shard.data_ptr() == output_tensor.data_ptr() else output_tensor
        if self._link is None:
            _filled(rest, shard)
        else:
            self._link.carry(shard, rest, abs(output_tensor.nbytes - input_tensor.nbytes), "all-gather")()


def _filled(target: Tensor, source: Tensor) -> Tensor:
    """With copies of `source`. On a GPU, torch's broadcasting copy reaches a quarter of the memory's speed."""
    if source.is_cuda:
        from moe_layer.bench.link import fill_with_copies  # imports Triton

        fill_with_copies(source, target)
    else:
        target.view(-1, *source.shape).copy_(source)
    return target


def mirror_peers(model: nn.Module, device: torch.device, link: Link | None, *, load: float = 1.0) -> None:
    """Reroutes all traffic of a model that was sharded over a process group whose other ranks do not exist.

    Under fixed dispatch and a forced routing, this rank gets `load` times the mean number of pairs.
    """
    for _, experts in routed_experts(model):
        dispatcher, config = experts.dispatcher, experts.config
        if isinstance(dispatcher, FixedDispatcher):
            ranks = dispatcher.ranks
            dispatcher.exchange.wire = wire = MirrorSlots(ranks, config.num_experts, config.top_k, link)
            if load != 1:  # this rank's own tokens stay as they are, so the peers send all of the excess
                ids = experts.get_buffer("drawn_ids").expand(ranks - 1, -1, -1)
                wire.takers = crowding(ids, dispatcher.experts_per_rank, ranks, 1 + (load - 1) * ranks / (ranks - 1))
        elif isinstance(dispatcher, AllToAllDispatcher):
            dispatcher.wire = MirrorWire(dispatcher.wire.size, device, link)
    if (context := context_of(model)) is not None:
        context.wire = MirrorContext(link)
    collective: Any = _MirrorCollective(link)
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(collective)
            module.set_custom_reduce_scatter(collective)
