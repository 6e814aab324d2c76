"""Replays a micro-batch's forward and backward as one CUDA graph, FSDP2's collectives included."""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moe_layer.parallel.dispatch.traffic import CapturedTraffic, meter_of
from moe_layer.parallel.placement import local_part
from moe_layer.parallel.watchdog import watching_replay
from moe_layer.step.capture import GraphPool, Replay

MicroBatch = Mapping[str, Any]


class _Captured(NamedTuple):
    replay: Replay
    loss: Tensor
    traffic: CapturedTraffic | None


class PassGraphs:
    """One graph for each kind of pass. They share their inputs and their memory."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._model, self._device, self._stream = model, device, torch.cuda.Stream(device)
        self._meter = meter_of(model)
        self._pool: GraphPool | None = None
        self._captured: dict[Hashable, _Captured] = {}
        self._inputs: dict[str, Any] = {}
        self._grads: list[tuple[nn.Parameter, Tensor]] = []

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

    def adopt_gradients(self) -> None:
        """After a rehearsed step. A graph adds to the gradients where they were when it was captured."""
        self._grads = [(each, each.grad) for each in self._model.parameters() if each.grad is not None]

    @torch.no_grad()
    def attach_gradients(self) -> None:
        """Before a replayed step. The caller may have set the gradients to None, or replaced them."""
        cleared = []
        for parameter, grad in self._grads:
            if parameter.grad is None:
                cleared.append(local_part(grad)[0])
            elif parameter.grad is not grad:
                grad.copy_(parameter.grad)
            else:
                continue
            parameter.grad = grad
        if cleared:
            torch._foreach_zero_(cleared)

    def replay(self, kind: Hashable, run: Callable[[MicroBatch], Tensor], micro_batch: MicroBatch) -> Tensor:
        """`run(micro_batch)`, where `run` is captured the first time that its `kind` comes."""
        for name, given in micro_batch.items():
            if name not in self._inputs:
                self._inputs[name] = given.clone() if isinstance(given, Tensor) else given
            elif isinstance(given, Tensor):
                self._inputs[name].copy_(given)
        if kind not in self._captured:
            self._captured[kind] = self._capture(run)
        replay, loss, traffic = self._captured[kind]
        with watching_replay(self._device):
            replay()
        if traffic is not None:
            traffic.replays += 1
        return loss.clone()

    def release(self) -> None:
        """Frees the graphs' memory, and their hold on NCCL's communicators."""
        if self._pool is not None:
            torch.cuda.synchronize(self._device)
            if self._meter is not None:
                self._meter.forget_graphs()
            self._pool, self._captured, self._inputs = None, {}, {}
            gc.collect()
        torch.cuda.empty_cache()

    def _capture(self, run: Callable[[MicroBatch], Tensor]) -> _Captured:
        pool = self._pool = self._pool or GraphPool(self._stream)
        gc.collect()
        with nullcontext() if self._meter is None else self._meter.capturing() as traffic, pool.growing():
            return _Captured(*pool.capture(lambda: run(dict(self._inputs))), traffic)
