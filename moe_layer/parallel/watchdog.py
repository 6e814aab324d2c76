"""A timeout for what torch's own cannot see: the collectives inside a replayed CUDA graph."""

import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from moe_layer.parallel.timeouts import default_timeout

_LONGEST_TICK_SECONDS = 1.0
_TICKS_IN_A_TIMEOUT = 20  # at least


def tick_seconds(timeout: float) -> float:
    return min(_LONGEST_TICK_SECONDS, timeout / _TICKS_IN_A_TIMEOUT)


def wait_for_stall(progress: Callable[[], object], timeout: Callable[[], float], stop: threading.Event) -> bool:
    """Returns True once `progress()` has stayed the same for `timeout()` seconds, and False when `stop` is set.

    A progress of None means that nothing is expected. Time is counted in ticks, and so not while a job is suspended.
    """
    latest, waited = None, 0.0
    while not stop.wait(tick := tick_seconds(timeout())):
        now = progress()
        latest, waited = now, waited + tick if now is not None and now == latest else 0.0
        if waited >= timeout():
            return True
    return False


def end_process(message: str) -> None:
    """No exception can reach a thread that waits for a GPU, so this ends the process, as torch's own timeout does."""
    print(f"moe_layer: rank {dist.get_rank()}: {message}", file=sys.stderr, flush=True)
    os._exit(1)


_stall_handlers: list[Callable[[str], None]] = [end_process]


@contextmanager
def handling_stalls(handler: Callable[[str], None]) -> Iterator[None]:
    """Within the block, `handler` gets the message and ends the process. It runs on another thread."""
    _stall_handlers.append(handler)
    try:
        yield
    finally:
        _stall_handlers.remove(handler)


@contextmanager
def watching_replay(device: torch.device) -> Iterator[None]:
    """Put it around `graph.replay()`. The process ends if that outlasts the default group's timeout.

    The host does not wait: the launch, which can block too, and the work itself are watched from other threads.
    """
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    watch = _watch_of(device)
    watch.timeout = default_timeout().total_seconds()
    watch.launched += 1
    event: Any = None
    try:
        yield
        if device.type == "cuda":
            event = torch.cuda.current_stream(device).record_event(torch.cuda.Event(blocking=True))
    finally:
        watch.events.put(event)


class _Watch:
    """One thread waits for the GPU. Another keeps the time, because any call into CUDA may block."""

    def __init__(self, device: torch.device) -> None:
        self.timeout = default_timeout().total_seconds()
        self.launched = self._finished = 0
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._count_finished, args=(device,), name="replays", daemon=True).start()
        threading.Thread(target=self._keep_time, name="replay timeout", daemon=True).start()

    def _count_finished(self, device: torch.device) -> None:
        torch.get_device_module(device).set_device(device)
        while True:
            if (event := self.events.get()) is not None:
                event.synchronize()
            self._finished += 1

    def _keep_time(self) -> None:
        def progress() -> int | None:
            return self._finished if self._finished < self.launched else None

        wait_for_stall(progress, lambda: self.timeout, threading.Event())
        _stall_handlers[-1](
            f"a replayed CUDA graph did not finish within the timeout of {self.timeout:g} s, so another rank has "
            "stalled or died"
        )


_watch_of = functools.cache(_Watch)
