"""One step's figures on their way from the device, and from the other ranks, to a record."""

import resource
import sys
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from moe_layer.metrics.clock import PHASES, StepClock
from moe_layer.metrics.record import Record
from moe_layer.metrics.routing import RoutingReader
from moe_layer.parallel.dispatch.traffic import DispatchStats

_PER_RANK = ("step", *PHASES, "dispatch", "exposed", "bytes", "memory", "tokens", "attention")


@dataclass(frozen=True)
class Constants:
    """What is the same in every step."""

    device: torch.device
    rank: int
    world_size: int
    group: Any  # gloo, and the meter's alone, so that its gathers need no order with other collectives
    routing: RoutingReader
    flops_per_token: float
    peak_tflops: float | None


@dataclass
class Work:
    """What this rank has done in one step."""

    counts: list[Tensor] = field(default_factory=list)  # for each micro-batch, its tokens and attention's FLOPs
    traffic: list[DispatchStats] = field(default_factory=list)


class StepInFlight:
    """A step that has ended. Its figures come first from the device, then from the ranks; each stage can be polled."""

    def __init__(self, job: Constants, clock: StepClock, values: Record, work: Work, with_loads: bool) -> None:
        self._job, self._with_loads = job, with_loads
        self.values = {name: v.item() if isinstance(v, Tensor) and v.is_cpu else v for name, v in values.items()}
        if job.rank == 0:
            routing, self._contents = job.routing.pack()
            self._on_device = [name for name, value in self.values.items() if isinstance(value, Tensor)]
            scalars = [values[name].detach().to(routing).reshape(1) for name in self._on_device]
            # The copies go to pinned memory, and are complete once the device has reached the end mark.
            self._copied = torch.cat([*scalars, routing]).to("cpu", non_blocking=True)
        counts = torch.stack(work.counts).sum(0) if work.counts else torch.zeros(2, device="cpu")
        self._counts = counts.to("cpu", non_blocking=True)
        self._lap, self._end = clock.end_step()
        self._on_host = {
            "dispatch": 1e3 * sum(stats.seconds for stats in work.traffic),
            "exposed": 1e3 * sum(stats.exposed_seconds for stats in work.traffic),
            "bytes": sum(stats.bytes_sent for stats in work.traffic),
            "memory": _peak_memory(job.device),
        }
        self._by_rank: list[Tensor] = []
        self._gather: Any = None

    def leave_device(self, wait: bool) -> bool:
        """Sends this rank's times to rank 0 if the device is done. Every rank must do so in the order of the steps."""
        if self._by_rank:
            return True
        if wait:
            self._end.wait()
        elif not self._end.reached():
            return False
        tokens, attention = self._counts.tolist()
        mine = self._lap.milliseconds(self._end) | self._on_host | {"tokens": tokens, "attention": attention}
        self._by_rank = [torch.tensor([mine[name] for name in _PER_RANK], dtype=torch.float64, device="cpu")]
        if self._job.world_size > 1:
            sent, is_first = self._by_rank[0], self._job.rank == 0
            if is_first:
                self._by_rank = list(sent.repeat(self._job.world_size, 1))
            self._gather = dist.gather(sent, self._by_rank if is_first else None, 0, self._job.group, async_op=True)
        return True

    def arrived(self, wait: bool) -> bool:
        if not self._by_rank:
            return False
        if self._gather is None:
            return True
        if wait or self._gather.is_completed():
            self._gather.wait()  # raises if it failed
            return True
        return False

    def record(self) -> Record:
        """Only rank 0 has the record, and only once `arrived` is true."""
        copied = self._copied.numpy()
        record = self.values | dict(zip(self._on_device, copied[: len(self._on_device)].tolist(), strict=True))
        by_rank = dict(zip(_PER_RANK, torch.stack(self._by_rank).numpy().T, strict=True))
        record.setdefault("tokens", int(by_rank["tokens"].sum()))
        record |= _speed(by_rank, record["tokens"], self._job) | _times(by_rank) | _communication(by_rank)
        routing = copied[len(self._on_device) :]
        return record | self._job.routing.metrics(routing, self._contents, with_loads=self._with_loads)


def _speed(by_rank: dict[str, np.ndarray], tokens: float, job: Constants) -> Record:
    seconds, attention = max(by_rank["step"].mean().item() / 1e3, 1e-9), by_rank["attention"].sum().item()
    flops = tokens * job.flops_per_token + attention
    tflops = flops / seconds / job.world_size / 1e12
    return {
        "tokens_per_s": tokens / seconds,
        "tokens_per_s_per_gpu": tokens / seconds / job.world_size,
        "tflops_per_gpu": tflops,
        "attention_share": attention / max(flops, 1),
        **({} if job.peak_tflops is None else {"mfu": tflops / job.peak_tflops}),
        "peak_memory_gib": round(by_rank["memory"].max().item() / 2**30, 4),
    }


def _times(by_rank: dict[str, np.ndarray]) -> Record:
    times = {name: by_rank[name].mean().item() for name in ("step", *PHASES)}
    if passes := times.pop("forward_backward"):
        times["forward_backward"] = passes + times.pop("forward") + times.pop("backward")
    if not times["rebalance"]:
        del times["rebalance"]
    return {f"time/{name}_ms": round(ms, 3) for name, ms in times.items()}


def _communication(by_rank: dict[str, np.ndarray]) -> Record:
    """Collectives make every rank's step equally long. The slow rank is the one that spends it working, not waiting.

    Waits inside the engine's own collectives look like work and can hide a late start, so data time is compared too.
    """
    data = by_rank["data"]
    working = data + by_rank["forward"] + by_rank["backward"] + by_rank["forward_backward"] - by_rank["dispatch"]
    behind = max(working - working.min(), data - data.min(), key=np.max)
    return {
        "comm/dispatch_ms": round(by_rank["dispatch"].mean().item(), 3),
        "comm/exposed_ms": round(by_rank["exposed"].mean().item(), 3),
        "comm/dispatch_bytes": round(by_rank["bytes"].mean().item()),
        "comm/lag_ms": round(behind.max().item(), 3),
        "comm/slowest_rank": int(behind.argmax()),
    }


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
