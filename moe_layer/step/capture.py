"""Capturing work as CUDA graphs that share one pool of memory."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch

from moe_layer.parallel.dispatch.traffic import CapturedTraffic, TrafficMeter
from moe_layer.parallel.watchdog import watching_replay
from moe_layer.step.reporting import StepError, first_line

Result = TypeVar("Result")
Replay = Callable[[], None]


@functools.cache
def capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since cuBLAS keeps a workspace for good for every stream that it has run on."""
    return torch.cuda.Stream(device)


class GraphPool:
    """Nothing else can use a pool's memory until the pool and all its graphs are gone.

    A graph may overwrite whatever was free when it was captured, so graphs that hand results to each other must be
    replayed in the order of their capture.
    """

    def __init__(self, device: torch.device, meter: TrafficMeter | None = None) -> None:
        """The `meter` of a sharded model's dispatch goes on counting in replays."""
        self._stream, self._meter, self._handle = capture_stream(device), meter, torch.cuda.graph_pool_handle()
        self._traffic: set[CapturedTraffic] = set()
        self.reserved_bytes = 0

    def finish(self) -> None:
        """Waits for the replays, after which the graphs may be dropped."""
        torch.cuda.synchronize(self._stream.device)
        if self._meter is not None:
            self._meter.forget_graphs(self._traffic)

    @contextmanager
    def growing(self) -> Iterator[None]:
        """Surrounds captures. During one the allocator cannot free its cache, so that is done first."""
        device = self._stream.device
        torch.cuda.synchronize(device)
        torch.clear_autocast_cache()
        torch.cuda.empty_cache()
        before, collects = torch.cuda.memory_reserved(device), gc.isenabled()
        gc.disable()  # freeing an old graph would invalidate the capture
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            # What was not captured has really run on that stream, such as the zeroing of the graphs' buffers.
            torch.cuda.current_stream(device).wait_stream(self._stream)
            if collects:
                gc.enable()
        self.reserved_bytes += torch.cuda.memory_reserved(device) - before

    def capture(self, run: Callable[[], Result]) -> tuple[Replay, Result]:
        """Runs nothing on the GPU. The tensors that `run` returns get their values at each replay."""
        if self._meter is None:
            replay, result, traffic = *self._capture(run), None
        else:
            with self._meter.capturing() as traffic:
                replay, result = self._capture(run)
            self._traffic.add(traffic)
        device = self._stream.device

        def watched_replay() -> None:
            with watching_replay(device):
                replay()
            if traffic is not None:
                traffic.replays += 1

        return watched_replay, result

    def _capture(self, run: Callable[[], Result]) -> tuple[Replay, Result]:
        graph = torch.cuda.CUDAGraph()
        try:
            # NCCL's watchdog and the writer of checkpoints go on using CUDA, and a kernel may be loaded meanwhile.
            graph.capture_begin(self._handle, capture_error_mode="relaxed")
            try:
                result = run()
            finally:
                graph.capture_end()
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = error.__context__ or error  # ending a capture that has failed raises an error of its own
            if isinstance(cause, torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(str(cause)) from error
            raise StepError(f"a micro-batch could not be captured ({first_line(cause)})", "cuda_graphs") from error
        return graph.replay, result


@contextmanager
def noting_host_waits() -> Iterator[list[str]]:
    """Once the block has ended, the list says where it waited for the GPU, which a capture cannot do."""
    places: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield places
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    for warning in caught:
        if "called a synchronizing" in str(warning.message):
            places.append(f"{warning.filename}:{warning.lineno}")
        else:
            warnings.showwarning(warning.message, warning.category, warning.filename, warning.lineno)
