"""Forked processes that share the work of tokenising, and never outlive the process that started them."""

import functools
import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, TypeVar

from moe_layer.train.data.config import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")
_context: Any = None  # in a worker


def usable_cores() -> int:
    """Returns 1 where a process cannot safely fork, or may have no children."""
    return (
        len(os.sched_getaffinity(0)) if sys.platform == "linux" and not multiprocessing.current_process().daemon else 1
    )


class Workers:
    """Calls functions of a `context` and an item. The context is inherited, so only items and results are pickled."""

    def __init__(self, context: Any, pool: ProcessPoolExecutor | None = None, count: int = 1) -> None:
        self._context, self._pool, self._count = context, pool, count

    def start(self, function: Callable[[Any, Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Hands out all items at once, and returns an iterator over the results, in order."""
        if self._pool is None:
            return self.map(function, items)
        return self._pool.map(functools.partial(_call, function), items)

    def map(self, function: Callable[[Any, Item], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Yields the results in order. Only two items for each worker are taken early."""
        if self._pool is None:
            yield from (function(self._context, item) for item in items)
            return
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(self._pool.submit(_call, function, item))
            if len(pending) > 2 * self._count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def forked_workers(context: Any, count: int) -> Iterator[Workers]:
    """With a `count` of 0 the caller does the work itself."""
    if count < 1:
        yield Workers(context)
        return
    lifeline = os.pipe()
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (context, *lifeline))
    try:
        yield Workers(context, pool, count)
        pool.shutdown()
    except BrokenProcessPool:
        raise DataError(
            "a process that was tokenising the data was killed, perhaps for want of memory. The same command goes on "
            "with the files that are left; `taskset` gives it fewer cores, and so fewer processes"
        ) from None
    finally:
        for end in lifeline:
            os.close(end)
        pool.shutdown(cancel_futures=True)


def _start_worker(context: Any, lifeline: int, parents_end: int) -> None:
    """A worker ends when the pipe closes, as it does if the parent fails or is killed, and so releases its locks."""
    global _context
    _context = context
    gc.freeze()  # or its first collection would copy every page that it inherited
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.close(parents_end)

    def end_with_parent() -> None:
        os.read(lifeline, 1)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _call(function: Callable[[Any, Item], Result], item: Item) -> Result:
    return function(_context, item)
