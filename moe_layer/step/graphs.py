"""Replays a micro-batch's forward and backward as one CUDA graph, an engine's collectives included."""

import gc
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.parallel.dispatch.traffic import CapturedTraffic, TrafficMeter
from moe_layer.train.errors import JobError

Pass = Callable[[Sequence[Tensor]], Tensor]


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: Tensor
    traffic: CapturedTraffic | None


class Graphs:
    """One graph for each kind of pass. They share their inputs and their memory, so they must be replayed in the order
    of their capture, though any that leaves the state as it found it may be repeated."""

    def __init__(self, device: torch.device, meter: TrafficMeter | None) -> None:
        self._device, self._meter, self._stream = device, meter, torch.cuda.Stream(device)
        self._captured: dict[Hashable, _Captured] = {}
        self._inputs: list[Tensor] = []

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Passes before the capture run on its stream, since autograd and cuBLAS tie their state to one."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def replay(self, kind: Hashable, run: Pass, inputs: Sequence[Tensor]) -> Tensor:
        """`run(inputs)`, where `run` is captured the first time that its `kind` comes."""
        self._inputs = self._inputs or [torch.empty_like(each) for each in inputs]
        for static, given in zip(self._inputs, inputs, strict=True):
            static.copy_(given)
        if kind not in self._captured:
            self._captured[kind] = self._capture(run)
        graph, result, traffic = self._captured[kind]
        graph.replay()
        if traffic is not None:
            traffic.replays += 1
        return result.clone()

    def release(self) -> None:
        """Frees the graphs' memory, which nothing else can use, and their hold on NCCL's communicators."""
        if self._captured:
            torch.cuda.synchronize(self._device)
            if self._meter is not None:
                self._meter.forget_graphs()
            self._captured.clear()
            gc.collect()
        torch.cuda.empty_cache()

    def _capture(self, run: Pass) -> _Captured:
        graph, pool = torch.cuda.CUDAGraph(), next((each.graph.pool() for each in self._captured.values()), None)
        try:
            with (
                nullcontext() if self._meter is None else self._meter.capturing() as traffic,
                # NCCL's watchdog and the writer of checkpoints go on using CUDA from their own threads.
                torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local"),
            ):
                result = run(self._inputs)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = error.__context__ or error  # ending a capture that has failed raises an error of its own
            if isinstance(cause, torch.OutOfMemoryError):
                raise torch.OutOfMemoryError(str(cause)) from error
            reason = str(cause).strip().partition("\n")[0]
            raise JobError(f"a micro-batch could not be captured ({reason}): set train.cuda_graphs=false") from error
        return _Captured(graph, result, traffic)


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
