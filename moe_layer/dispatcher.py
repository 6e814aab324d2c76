"""How tokens reach their experts and come back. `moe_layer.parallel` implements it across ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from moe_layer.core.types import Routing

LocalExperts = Callable[[Tensor, Routing], Tensor]
"""This rank's experts: rows, and their routing in local expert numbers, to each row's weighted sum."""


class Dispatched(NamedTuple):
    y: Tensor
    dropped: Tensor | None = None  # pairs that found no room at their destination


class Transfer(Protocol):
    """One batch on its way. It holds all the state of the call."""

    @property
    def dropped(self) -> Tensor | None:
        """How many of the batch's pairs found no room at their destination; None if all did."""

    def receive(self) -> tuple[Tensor, Routing]:
        """The rows for this rank's experts, and their routing in local expert numbers."""

    def combine(self, rows: Tensor) -> Tensor:
        """Returns each row's result to its token, and sums."""


class Dispatcher(Protocol):
    """Moves a whole batch at once. To cut the work up and overlap it, subclass `DrivingDispatcher` instead."""

    def dispatch(self, x: Tensor, routing: Routing) -> Transfer:
        """Starts sending x [T, H]. Work queued before `receive` overlaps with it."""


class DrivingDispatcher(ABC):
    """A dispatcher that calls the experts itself, as often as it likes."""

    @abstractmethod
    def run(self, x: Tensor, routing: Routing, experts: LocalExperts) -> Dispatched:
        """Sends x [T, H] through its experts, and returns each token's sum."""


def run_experts(
    dispatcher: Dispatcher | DrivingDispatcher,
    x: Tensor,
    routing: Routing,
    experts: LocalExperts,
    shared: Callable[[], Tensor | None] | None = None,
) -> Dispatched:
    """Adds the result of `shared`, which runs while a whole batch is on its way."""
    if isinstance(dispatcher, DrivingDispatcher):
        extra = None if shared is None else shared()
        y, dropped = dispatcher.run(x, routing, experts)
    else:
        transfer = dispatcher.dispatch(x, routing)
        extra = None if shared is None else shared()
        y, dropped = transfer.combine(experts(*transfer.receive())), transfer.dropped
    return Dispatched(y if extra is None else y + extra, dropped)


@dataclass(frozen=True)
class _Stay:
    x: Tensor
    routing: Routing
    dropped: None = None

    def receive(self) -> tuple[Tensor, Routing]:
        return self.x, self.routing

    def combine(self, rows: Tensor) -> Tensor:
        return rows


class LocalDispatcher:
    """All experts are here, so nothing moves."""

    def dispatch(self, x: Tensor, routing: Routing) -> Transfer:
        return _Stay(x, routing)
