"""One layer's exchange of equal slots: the wire, metered, and the hosts' agreement on how long a slot is."""

import itertools
import weakref

import torch
from torch import Tensor

from moe_layer.parallel.dispatch.in_step import Call, require_in_step
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.parallel.wire import Arrival, SlotWire

_EXCHANGES: "weakref.WeakValueDictionary[int, SlotExchange]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()
_NOT_COMPILED = -1  # in the place of a number of tokens
_REASON_BYTES = 400


class PeerNotCompiledError(RuntimeError):
    """Some of the ranks that share a layer's experts have compiled it, and others cannot."""


class SlotExchange:
    skips_shape_check = False  # the caller vouches that all ranks make the same calls on as many tokens

    def __init__(self, wire: SlotWire, meter: TrafficMeter, layer: int) -> None:
        self.wire, self.meter, self.layer = wire, meter, layer
        number = next(_NUMBERS)
        _EXCHANGES[number] = self
        # How an op finds this object. A tensor, because an int would make torch.compile build a graph for each layer.
        self.handle = torch.tensor(number, device="cpu")

    def agree(self, tokens: int, call: Call) -> tuple[int, bool, bool]:
        """The most tokens on any rank, and whether any needs the gradient of x, and of the routing weights."""
        counts, calls = self._from_every_rank(tokens, call)
        return max(counts), any(each.x_needs_grad for each in calls), any(each.weights_need_grad for each in calls)

    def require_alike(self, tokens: int, call: Call) -> None:
        counts, calls = self._from_every_rank(tokens, call)
        if len(set(counts)) > 1:
            raise RuntimeError(
                f'a compiled layer with dispatch="fixed" needs as many tokens on every rank, got {counts}: pad the '
                "batches to one length, and mask the padding"
            )
        if len(set(calls)) > 1:
            raise RuntimeError('a compiled layer with dispatch="fixed" needs the same inputs to train on every rank')

    def require_all_uncompiled(self, reason: str) -> None:
        """For a rank that could not compile this layer. An eager layer's exchanges differ from a compiled one's."""
        table = self.wire.between_hosts([_NOT_COMPILED, *[0] * len(Call._fields)])
        if any(row[0] != _NOT_COMPILED for row in table):
            self._raise_for_peers(table, reason)

    def gather(self, rows: Tensor) -> Arrival:
        return self._metered(self.wire.gather(rows), rows.nbytes, rows.device)

    def swap(self, slots: Tensor) -> Arrival:
        return self._metered(self.wire.swap(slots), slots.nbytes // self.wire.size, slots.device)

    def _from_every_rank(self, tokens: int, call: Call) -> tuple[list[int], list[Call]]:
        """Between the hosts, which do not wait for their devices."""
        table = [[tokens, *call]] if self.skips_shape_check else self.wire.between_hosts([tokens, *call])
        if any(row[0] == _NOT_COMPILED for row in table):
            self._raise_for_peers(table, "")
        calls = [Call(*row[1:]) for row in table]
        require_in_step(calls)
        return [row[0] for row in table], calls

    def _raise_for_peers(self, table: list[list[int]], own_reason: str) -> None:
        """Every rank raises, and each with the reason of the first that failed."""
        reasons = self.wire.between_hosts(list(own_reason.encode()[:_REASON_BYTES].ljust(_REASON_BYTES)))
        rank = next(rank for rank, row in enumerate(table) if row[0] == _NOT_COMPILED)
        reason = bytes(reasons[rank]).decode(errors="ignore").strip()
        raise PeerNotCompiledError(f"rank {rank} of those that share the experts could not compile a layer ({reason})")

    def _metered(self, arrival: Arrival, slot_bytes: int, device: torch.device) -> Arrival:
        self.meter.stats.bytes_sent += slot_bytes * (self.wire.size - 1)
        return self.meter.exposed(arrival, device, self.layer)


def exchange_of(handle: Tensor) -> SlotExchange:
    return _EXCHANGES[int(handle)]
