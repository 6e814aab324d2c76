"""Counted dispatch: a token crosses the wire once per destination, and comes back already summed.

    forward    pack ─ out ┄ (shared expert) ┄ arrive ─ experts ─ back ─ unpack
    backward   unpack ─ arrive ┄ (shared expert) ┄ back ─ experts ─ out ─ pack

The host waits once, in forward, for a table of every rank's row counts. Backward reuses it.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from moe_layer.core.precision import accumulation_dtype, compute_dtype
from moe_layer.core.types import Permutation, Routing
from moe_layer.dispatcher import Transfer
from moe_layer.nn.config import MoEConfig
from moe_layer.ops.api import permute, unpermute
from moe_layer.parallel.dispatch.in_step import Call, require_in_step
from moe_layer.parallel.dispatch.packing import (
    from_fp8_words,
    heaviest_visits,
    pack,
    plan_visits,
    ration,
    read_metadata,
    to_fp8_words,
)
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.parallel.wire import Arrival, Wire


class AllToAllDispatcher:
    """One layer's dispatcher. Rank r of the wire holds the r-th equal run of experts."""

    left_open: tuple[DeviceMesh, Wire] | None = None  # if the user chose no dispatch: the mesh, and the first wire

    def __init__(
        self, config: MoEConfig, wire: Wire, meter: TrafficMeter, *, layer: int = 0, max_rows: int | None = None
    ) -> None:
        self.wire, self.meter, self.layer, self.max_rows = wire, meter, layer, max_rows
        self.experts_per_rank = config.num_experts // wire.size
        self.backend, self.fp8 = config.backend, config.fp8

    @torch.compiler.disable
    def dispatch(self, x: Tensor, routing: Routing) -> Transfer:
        x = x.to(compute_dtype(x))
        weights = routing.weights.to(accumulation_dtype(x.dtype))
        call = Call.of(self.layer, x, weights)
        with self.meter.timing(x.device), torch.no_grad():
            rows = to_fp8_words(x.detach(), self.backend) if self.fp8 else x.detach()
            route, arrivals, dropped = self._send(rows, Routing(routing.expert_ids, weights.detach()), call)
        self.meter.collect_finished()  # while the rows travel
        # Another rank may want gradients that this one does not: backward must still come this way.
        anchor = x.new_empty(0, requires_grad=route.x_needs_grad or route.weights_need_grad)
        return _Transfer(route, _Depart.apply(x, weights, anchor, route), arrivals, x.dtype, dropped)

    def _send(self, x: Tensor, routing: Routing, call: Call) -> tuple["_Route", list[Arrival], Tensor | None]:
        me, ranks, K = self.wire.rank, self.wire.size, routing.expert_ids.shape[1]
        layout = plan_visits(routing.expert_ids, self.experts_per_rank, ranks)
        header = torch.tensor(call, dtype=torch.int64, device="cpu").to(x.device, non_blocking=True)
        arrival = self.wire.share(torch.cat([layout.visits.sum(0), layout.pairs.sum(0), header]))
        buffer = pack(x, routing, layout.visits, self.experts_per_rank, self.backend)
        table = arrival().tolist()  # the one host wait

        calls = [Call(*row[2 * ranks :]) for row in table]
        require_in_step(calls)
        pairs = [row[ranks : 2 * ranks] for row in table]  # [source][destination], like rows
        rows = wanted = [row[:ranks] for row in table]
        if self.max_rows is not None:
            rationed = [ration(list(column), self.max_rows) for column in zip(*wanted, strict=True)]
            rows = [list(row) for row in zip(*rationed, strict=True)]
        dropped = None
        if rows[me] != wanted[me]:
            visits = heaviest_visits(layout, routing.weights, rows[me])
            dropped = layout.pairs.masked_fill(visits, 0).sum()
            buffer = pack(x, routing, visits, self.experts_per_rank, self.backend)

        send, receive = rows[me], [row[me] for row in rows]
        count = sum(send)
        route = _Route(
            self,
            buffer.destinations,
            buffer.permutation._replace(pair_of_row=buffer.permutation.pair_of_row[:count]),
            send,
            receive,
            top_k=K,
            max_pairs=sum(min(row[me], K * taken) for row, taken in zip(pairs, receive, strict=True)),
            x_needs_grad=any(call.x_needs_grad for call in calls),
            weights_need_grad=any(call.weights_need_grad for call in calls),
        )
        arrivals = [route.out(buffer.rows[:count]), route.out(buffer.metadata[:count])]

        stats = self.meter.stats
        stats.rows_sent += count - send[me]
        stats.pairs_sent += sum(pairs[me]) - pairs[me][me]
        stats.dropped_rows += sum(wanted[me]) - count
        stats.peak_rows = max(stats.peak_rows, sum(receive))
        return route, arrivals, dropped


@dataclass(frozen=True, eq=False)
class _Route:
    """One call's way out and back. Backward keeps it, so it holds indices and no rows."""

    dispatcher: AllToAllDispatcher
    destinations: Tensor
    permutation: Permutation
    send: list[int]
    receive: list[int]
    top_k: int
    max_pairs: int  # that the received rows hold; exact unless rows were dropped
    x_needs_grad: bool  # on any rank
    weights_need_grad: bool
    returning: list[Arrival | None] = field(default_factory=list)  # gradients, from _Arrive's backward to _Depart's

    def out(self, rows: Tensor) -> Arrival:
        return self._exchange(rows, self.send, self.receive)

    def back(self, rows: Tensor) -> Arrival:
        return self._exchange(rows, self.receive, self.send)

    def pack(self, x: Tensor) -> Tensor:
        return permute(x, self.destinations, len(self.send), max_pairs=sum(self.send), backend=self.dispatcher.backend)[
            0
        ]

    def unpack(self, rows: Tensor) -> Tensor:
        return unpermute(rows, self.permutation, backend=self.dispatcher.backend)

    def timing(self) -> Any:
        return self.dispatcher.meter.timing(self.destinations.device)

    def _exchange(self, rows: Tensor, send: list[int], receive: list[int]) -> Arrival:
        wire = self.dispatcher.wire
        self.dispatcher.meter.stats.bytes_sent += (sum(send) - send[wire.rank]) * rows.shape[1] * rows.element_size()
        return self.dispatcher.meter.exposed(wire.exchange(rows, send, receive), rows.device)


@dataclass(frozen=True, eq=False)
class _Transfer:
    route: _Route
    ticket: Tensor
    arrivals: list[Arrival]
    dtype: torch.dtype  # of the tokens
    dropped: Tensor | None

    @torch.compiler.disable
    def receive(self) -> tuple[Tensor, Routing]:
        rows, expert_ids, weights = _Arrive.apply(self.ticket, self.route, self.arrivals, self.dtype)
        self.arrivals.clear()  # frees the send buffers before the experts allocate theirs
        return rows, Routing(expert_ids, weights, max_pairs=self.route.max_pairs)

    @torch.compiler.disable
    def combine(self, rows: Tensor) -> Tensor:
        return _Combine.apply(rows, self.route)


class _Depart(torch.autograd.Function):
    """Returns an empty ticket for `_Arrive`. Whatever runs between the two overlaps with the wire, in backward too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, anchor: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return x.new_empty(0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        route: _Route = ctx.route
        with route.timing():
            grads = [None if arrival is None else route.unpack(arrival()) for arrival in route.returning]
        route.returning.clear()
        return *grads, None, None


class _Arrive(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, ticket: Tensor, route: _Route, arrivals: list[Arrival], dtype: torch.dtype
    ) -> tuple[Tensor, Tensor, Tensor]:
        with route.timing():
            rows, metadata = (arrival() for arrival in arrivals)
            expert_ids, weights = read_metadata(metadata, route.top_k, accumulation_dtype(dtype))
            rows = from_fp8_words(rows, dtype) if route.dispatcher.fp8 else rows
        ctx.route = route
        rows, weights = rows.detach(), weights.detach()
        needs = ((rows, route.x_needs_grad), (weights, route.weights_need_grad))
        ctx.mark_non_differentiable(expert_ids, *(tensor for tensor, needed in needs if not needed))
        ctx.set_materialize_grads(False)
        return rows, expert_ids, weights

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_rows: Tensor, _: None, grad_weights: Tensor) -> tuple[Tensor, None, None, None]:
        route: _Route = ctx.route
        route.returning[:] = [
            route.back(grad_rows) if route.x_needs_grad else None,
            route.back(grad_weights) if route.weights_need_grad else None,
        ]
        return (grad_rows if route.x_needs_grad else grad_weights).new_empty(0), None, None, None


class _Combine(torch.autograd.Function):
    """Saves no tensor, so activation checkpointing stops short of repeating it where nothing later needs it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        with route.timing():
            return route.unpack(route.back(rows)())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        route: _Route = ctx.route
        with route.timing():
            return route.out(route.pack(grad))(), None
