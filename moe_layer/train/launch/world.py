"""The job's ranks: how they meet, and how they agree."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from moe_layer.parallel.groups import start_default_group
from moe_layer.parallel.ranks import HOST_GROUP, from_every_rank, host_group, new_host_group
from moe_layer.parallel.startup.devices import describe_device, least_gpu_bytes, local_gpu, require_one_kind
from moe_layer.parallel.startup.rendezvous import fresh_store
from moe_layer.parallel.timeouts import all_groups
from moe_layer.parallel.watchdog import handling_stalls
from moe_layer.train.errors import JobError, LostPeerError, blaming_input, explaining_failures
from moe_layer.train.launch.alarm import Alarm
from moe_layer.train.launch.restarting import RESTARTING, Restart, start_again

Result = TypeVar("Result")
_TIME_TO_REPORT = timedelta(seconds=60)  # for a rank that fails before it has met the others


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    timeout: timedelta
    control: dist.ProcessGroup  # on the CPU, so that agreeing never waits for the device
    callers_groups: tuple[dist.ProcessGroup, ...] = ()  # which were there before the job
    gpu_bytes: int | None = None  # the least that any rank has; None on CPUs
    start_timeout: timedelta = timedelta()
    alarm: Alarm | None = None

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
        self._set_timeout(self.timeout, starting=False)

    @contextmanager
    def one_run(self) -> Iterator[None]:
        """For a sweep: each run has `start_timeout` again, and the host groups that it has made end with it."""
        host_group()  # which is shared, and stays
        earlier = all_groups()
        self._set_timeout(max(self.timeout, self.start_timeout), starting=True)
        yield
        dist.barrier(self.control)
        for group in all_groups():
            if group not in earlier and group.group_desc == HOST_GROUP:
                dist.destroy_process_group(group)

    def _set_timeout(self, timeout: timedelta, *, starting: bool) -> None:
        for group in all_groups():
            if group not in self.callers_groups:
                group.set_timeout(timeout)
        if self.alarm is not None:
            self.alarm.is_starting = starting


class Launch:
    """What torchrun or DeepSpeed's launcher put in the environment. With neither, the job is one rank."""

    def __init__(self, *, may_restart: bool = False) -> None:
        """`may_restart` says that the job is the whole program, so that its command line can be run again."""
        self._may_restart = may_restart
        self.launched = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        self.size = int(os.environ["WORLD_SIZE"]) if self.launched else 1
        self.rank = int(os.environ["RANK"]) if self.launched else 0
        self._alarm: Alarm | None = None
        self._has_tried = False

    @contextmanager
    def join(
        self, device_type: str | None, timeout: timedelta, start_timeout: timedelta = timedelta()
    ) -> Iterator[World]:
        """Starts the process group, unless the caller has one. `start_timeout` holds until `finish_starting`."""
        patience, callers_groups, ours = max(timeout, start_timeout), tuple(all_groups()), not dist.is_initialized()
        store = self._connect(patience, timeout) if ours else None
        with self._naming_failures():
            device = _own_device(device_type)
            with blaming_input():
                if store is not None:
                    start_default_group(device, store, self.rank, self.size, patience, nccl="nccl")
                control = host_group() if ours else new_host_group()  # the job changes no group that outlives it
                control.set_timeout(patience)
                devices = from_every_rank(describe_device(device), control)
                require_one_kind(devices)
            rank, size, gpu_bytes = dist.get_rank(), dist.get_world_size(), least_gpu_bytes(devices)
            yield World(rank, size, device, timeout, control, callers_groups, gpu_bytes, start_timeout, self._alarm)
            if ours:
                dist.barrier(control)
        if self._alarm is not None:
            self._alarm.close()
        if ours:  # not after a failure: destroying a group waits for its collectives
            dist.barrier(control)  # rank 0 may hold the store, which the others' alarms have used until now
            dist.destroy_process_group()
        self._alarm, self._has_tried = None, False

    def print_once(self, message: str) -> None:
        """Reports this rank's failure. Each host prints the first that any rank has reported."""
        if self.size > 1 and not self._has_tried:
            with suppress(ValueError, JobError):
                self._connect(_TIME_TO_REPORT, _TIME_TO_REPORT)
        if self._alarm is None:
            print(message, file=sys.stderr, flush=True)
        else:
            self._alarm.report(message)

    @contextmanager
    def _naming_failures(self) -> Iterator[None]:
        alarm = self._alarm
        try:
            with explaining_failures(), nullcontext() if alarm is None else handling_stalls(alarm.stalled):
                try:
                    yield
                except Restart as request:
                    self._restart(request.ceilings)
                    raise
        except LostPeerError as error:
            raise JobError(f"{'' if alarm is None else alarm.whereabouts()}{error}") from error
        except JobError:
            raise
        except Exception as error:  # its traceback is printed on this rank alone
            if alarm is not None:
                alarm.report(f"error: {type(error).__name__}: {' '.join(str(error).split())}")
            raise

    def _restart(self, ceilings: str) -> None:
        """Returns if the job cannot start again."""
        if self._may_restart and self._alarm is not None:
            self._alarm.restart(ceilings)
        elif self._may_restart and self.size == 1:
            print(f"The job {RESTARTING}", flush=True)
            start_again(ceilings)

    def _connect(self, patience: timedelta, timeout: timedelta) -> dist.Store:
        self._has_tried = True
        try:
            store = fresh_store(self.rank, self.size, patience) if self.launched else dist.HashStore()
        except (dist.DistStoreError, dist.DistNetworkError) as error:
            reason = str(error).splitlines()[0]
            raise JobError(f"the ranks did not all meet within parallel.start_timeout ({reason})") from error
        if self.size > 1:
            self._alarm = Alarm(store, self.rank, self.size, timeout.total_seconds())
        return store


def _own_device(device_type: str | None) -> torch.device:
    if device_type == "cpu" or (device_type is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise JobError("train.device is cuda, but torch sees no GPU")
    torch.cuda.set_device(device := local_gpu())
    return device
