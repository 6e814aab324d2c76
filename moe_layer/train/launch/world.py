"""The job's ranks: how they meet, and how they agree."""

import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moe_layer.parallel.ranks import from_every_rank, host_group, new_host_group
from moe_layer.parallel.timeouts import all_groups
from moe_layer.train.errors import JobError, blaming_input
from moe_layer.train.launch.rendezvous import fresh_store

Result = TypeVar("Result")
_GRACE_SECONDS = 2  # how long a failing rank waits for the others to fail alike


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    timeout: timedelta
    control: dist.ProcessGroup  # on the CPU, so that agreeing never waits for the device
    callers_groups: tuple[dist.ProcessGroup, ...] = ()  # which were there before the job

    def any(self, flag: bool) -> bool:
        return any(self.gather(flag))

    def gather(self, value: Any) -> list[Any]:
        return from_every_rank(value, self.control)

    def ask_first_rank(self, question: Callable[[], Result]) -> Result:
        """Runs `question` on rank 0. Every rank gets its answer, or its JobError."""
        reply: list = [None, None]
        if self.rank == 0:
            try:
                with blaming_input():
                    reply[0] = question()
            except JobError as error:
                reply[1] = error
        dist.broadcast_object_list(reply, src=0, group=self.control)
        if reply[1] is not None:
            raise reply[1]
        return reply[0]

    def new_cpu_group(self) -> dist.ProcessGroup:
        return new_host_group(self.timeout)

    def finish_starting(self) -> None:
        """Waits for the slowest rank. From then on, no collective of the job may take longer than `timeout`."""
        dist.barrier(self.control)
        for group in all_groups():
            if group not in self.callers_groups:
                group.set_timeout(self.timeout)


class Launch:
    """What torchrun or DeepSpeed's launcher put in the environment. With neither, the job is one rank."""

    def __init__(self) -> None:
        self.launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        self.size = int(os.environ["WORLD_SIZE"]) if self.launched else 1
        self.rank = int(os.environ["RANK"]) if self.launched else 0
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or self.local_rank + 1)
        self._store: dist.Store | None = None
        self._has_tried = False

    @contextmanager
    def join(
        self, device_type: str | None, timeout: timedelta, start_timeout: timedelta = timedelta()
    ) -> Iterator[World]:
        """Starts the process group, unless the caller has one. `start_timeout` holds until `finish_starting`."""
        patience, callers_groups = max(timeout, start_timeout), tuple(all_groups())
        device = self._device(device_type)
        ours = not dist.is_initialized()
        if ours:
            if self.local_size == self.size and sys.platform == "linux":
                os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # one node need not listen to the network
            # NCCL refuses two ranks on one GPU.
            nccl = device.type == "cuda" and self.local_size <= torch.cuda.device_count()
            store = self._connect(patience)
            dist.init_process_group(
                "nccl" if nccl else "gloo", store=store, rank=self.rank, world_size=self.size, timeout=patience
            )
        control = host_group() if ours else new_host_group()  # the job sets no timeout on a group that outlives it
        control.set_timeout(patience)
        yield World(dist.get_rank(), dist.get_world_size(), device, timeout, control, callers_groups)
        if ours:  # not after a failure: destroying a group waits for its collectives
            dist.barrier(control)
            dist.destroy_process_group()

    def print_once(self, message: str) -> None:
        """Of the ranks that fail with the same message, only the first prints it."""
        key = "failure/" + hashlib.sha256(message.encode(errors="replace")).hexdigest()
        store, first = None, True
        if self.size > 1:
            with suppress(RuntimeError, ValueError, JobError):  # the rank that held the store may be gone
                store = self._store if self._has_tried else self._connect(timedelta(seconds=60))
                first = store is None or store.add(key, 1) == 1
        if first:
            print(message, file=sys.stderr, flush=True)
        deadline = time.monotonic() + _GRACE_SECONDS
        with suppress(RuntimeError):
            while store is not None and store.add(key, 0) < self.size and time.monotonic() < deadline:
                time.sleep(0.05)
            if store is not None:
                time.sleep(0.2)  # so that the others see the full count before the store goes

    def _connect(self, timeout: timedelta) -> dist.Store:
        self._has_tried = True
        self._store = fresh_store(self.rank, self.size, timeout) if self.launched else dist.HashStore()
        return self._store

    def _device(self, device_type: str | None) -> torch.device:
        if device_type == "cpu" or (device_type is None and not torch.cuda.is_available()):
            return torch.device("cpu")
        if not torch.cuda.is_available():
            raise JobError("train.device is cuda, but torch sees no GPU")
        device = torch.device("cuda", self.local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        return device
