"""How tokens reach their experts and come back. `moe_layer.parallel` implements it across ranks."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from moe_layer.routing import Routing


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
    def dispatch(self, x: Tensor, routing: Routing) -> Transfer:
        """Starts sending x [T, H]. Work queued before `receive` overlaps with it."""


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
