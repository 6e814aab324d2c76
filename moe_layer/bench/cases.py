"""The values that a suite hands to the harness."""

import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

FLOOR = "floor"


class Workload(Protocol):
    """A problem size. It is hashable, and travels between processes."""

    @property
    def name(self) -> str: ...

    @property
    def shape(self) -> str: ...

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def forward_flops(self) -> int:
        """Backward costs twice as many."""

    @property
    def footprint(self) -> int:
        """About how many bytes of device memory one contender needs."""


class Search(NamedTuple):
    """How much of its own tile search a peer runs."""

    full: bool = False
    part: int | None = None  # only this share of the short list, so that the shares compile side by side


class Trial(NamedTuple):
    """A contender, bound to its inputs."""

    forward: Callable[[], Tensor]
    backward: Callable[[Tensor], Sequence[Tensor]]  # from the output to the gradients
    expected: Callable[[], Mapping[str, Tensor]] | None  # the right output and gradients, in that order
    notes: tuple[str, ...] = ()  # the ways in which it runs at less than its best, or does other work


def _no_obstacle(case: "Case") -> str | None:
    return None


@dataclass(frozen=True)
class Contender:
    name: str
    label: str
    build: Callable[["Case", Search], Trial] = field(compare=False)
    obstacle: Callable[["Case"], str | None] = field(default=_no_obstacle, compare=False)
    modules: tuple[str, ...] = ()  # what it imports
    parts: int = 1  # the processes that share its first-call compiling; 0 if it compiles nothing
    ours: bool = False


class Case(NamedTuple):
    workload: Any  # the suite's own kind of Workload
    contender: Contender
    device: torch.device
    scope: str = "block"
    routing: str = "even"

    def obstacle(self) -> str | None:
        """Why it cannot run, where that is known without trying."""
        for package in (module.partition(".")[0] for module in self.contender.modules):
            if importlib.util.find_spec(package) is None:
                return f"{package} is not installed"
        return self.contender.obstacle(self)


def gradients_of(leaves: Sequence[Tensor], grad_output: Tensor | None) -> Callable[[Tensor], Sequence[Tensor]]:
    return lambda output: torch.autograd.grad(output, leaves, grad_output)
