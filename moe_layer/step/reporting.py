"""How the fast path tells its caller what it does, and why it has stopped."""

import logging
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from moe_layer.parallel.ranks import rank


class StepError(RuntimeError):
    """Compiling or capturing has failed in a way that no slower path can take over from."""

    def __init__(self, cause: str, option: str) -> None:
        super().__init__(f"{cause}: set {option}=False")
        self.cause, self.option = cause, option  # a caller may have a name of its own for the option


class Observer(Protocol):
    def message(self, text: str) -> None:
        """Says that something runs more slowly than it might, and why."""

    def phase(self, name: str) -> AbstractContextManager[object]:
        """Surrounds "data", "forward", "backward" or, where the two cannot be told apart, "forward_backward"."""


class LoggingObserver:
    """Logs each message once, on rank 0."""

    def __init__(self) -> None:
        self._said: set[str] = set()

    def message(self, text: str) -> None:
        if text not in self._said and rank() == 0:
            logging.getLogger("moe_layer").warning("moe_layer: %s", text)
        self._said.add(text)

    def phase(self, name: str) -> AbstractContextManager[object]:
        return nullcontext()


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
