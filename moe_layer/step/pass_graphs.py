"""Replays a micro-batch's forward and backward as one CUDA graph, FSDP2's collectives included."""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.parallel.dispatch.traffic import meter_of
from moe_layer.step.capture import GraphPool, Replay, capture_stream

MicroBatch = Mapping[str, Any]


class PassGraphs:
    """One graph for each kind of pass. They share their inputs and their memory."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device, self._stream = device, capture_stream(device)
        self._meter = meter_of(model)
        self._pool: GraphPool | None = None
        self._captured: dict[Hashable, tuple[Replay, Tensor]] = {}
        self._inputs: dict[str, Any] = {}

    @property
    def reserved_bytes(self) -> int:
        return 0 if self._pool is None else self._pool.reserved_bytes

    @property
    def is_captured(self) -> bool:
        return bool(self._captured)

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """Passes before the capture run on its stream, since autograd and cuBLAS tie their state to one."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            yield
        current.wait_stream(self._stream)

    def replay(self, kind: Hashable, run: Callable[[MicroBatch], Tensor], micro_batch: MicroBatch) -> Tensor:
        """`run(micro_batch)`, where `run` is captured the first time that its `kind` comes."""
        for name, given in micro_batch.items():
            if name not in self._inputs:
                self._inputs[name] = given.clone() if isinstance(given, Tensor) else given
            elif isinstance(given, Tensor):
                self._inputs[name].copy_(given)
        if kind not in self._captured:
            self._captured[kind] = self._capture(run)
        replay, loss = self._captured[kind]
        replay()
        return loss.clone()

    def release(self) -> None:
        """Frees the graphs' memory, and their hold on NCCL's communicators."""
        if self._pool is not None:
            self._pool.finish()
            self._pool, self._captured, self._inputs = None, {}, {}
            gc.collect()
        torch.cuda.empty_cache()

    def _capture(self, run: Callable[[MicroBatch], Tensor]) -> tuple[Replay, Tensor]:
        pool = self._pool = self._pool or GraphPool(self._device, self._meter)
        gc.collect()
        with pool.growing():
            return pool.capture(lambda: run(dict(self._inputs)))
