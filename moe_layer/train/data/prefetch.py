"""Prepares the next step's batch while a step runs."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from moe_layer.train.data.batch import Batch


class Prefetcher:
    """A batch is a function of its step, so one that is prepared and never taken changes nothing."""

    def __init__(self, batch: Callable[[int], Batch]) -> None:
        self._batch = batch
        self._thread: ThreadPoolExecutor | None = None
        self._prepared: dict[int, Future[Batch]] = {}  # by step

    def prepare(self, step: int) -> None:
        self._thread = self._thread or ThreadPoolExecutor(1, "prefetch")
        self._prepared = {step: self._thread.submit(self._batch, step)}

    def take(self, step: int) -> Batch:
        """Raises whatever preparing the batch raised."""
        return self._prepared.pop(step).result() if step in self._prepared else self._batch(step)

    def close(self) -> None:
        """Ends the thread. A later `prepare` starts another."""
        if self._thread is not None:
            self._thread.shutdown()
        self._thread, self._prepared = None, {}
