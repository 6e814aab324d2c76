"""Every contender's first call, side by side in processes of their own, to fill the compilers' caches on disk."""

import functools
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from moe_layer.bench.cases import Case, Contender, Search
from moe_layer.bench.session import Session
from moe_layer.bench.worker import Failure, OutOfTime, Worker

_CONTEXT_BYTES = 2**30  # a process's CUDA context and libraries


@dataclass
class Outcome:
    problems: dict[Case, str] = field(default_factory=dict)
    first_calls: dict[Case, float] = field(default_factory=dict)  # seconds, with an empty cache


class _Job(NamedTuple):
    cases: Sequence[Case]  # of one contender and one workload
    search: Search
    empty_cache: bool = False


def warm_up(cases: Sequence[Case], *, jobs: int, timeout: float, full_search: bool, first_call: bool) -> Outcome:
    """With `first_call`, each of our contenders also runs its first case on an empty cache."""
    outcome = Outcome()
    if not cases:
        return outcome
    device, late = cases[0].device, dict[Contender, str]()
    room = _Room(0.9 * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else float("inf"))

    def run(job: _Job) -> None:
        contender = job.cases[0].contender
        with room.hold(job.cases[0].workload.footprint + _CONTEXT_BYTES):
            if contender in late:
                outcome.problems.update(dict.fromkeys(job.cases, late[contender]))
            elif isinstance(failure := _run(job, timeout, outcome), OutOfTime):
                late[contender] = f"first call: {failure}"
                if job.search.part is not None:  # every workload needs every part
                    outcome.problems.update({case: late[contender] for case in cases if case.contender == contender})

    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(run, _plan(cases, full_search, first_call)))
    return outcome


def _plan(cases: Sequence[Case], full_search: bool, first_call: bool) -> Iterator[_Job]:
    """The jobs, those of the slowest compilers first."""
    contenders = dict.fromkeys(case.contender for case in cases if case.contender.parts)
    for contender in sorted(contenders, key=lambda contender: (-contender.parts, contender.ours)):
        own = [case for case in cases if case.contender == contender]
        workloads = list(dict.fromkeys(case.workload for case in own))
        parts = 1 if full_search else contender.parts
        for number in range(max(parts, len(workloads))):
            search = Search(full_search, number % parts if parts > 1 else None)
            yield _Job([case for case in own if case.workload == workloads[number % len(workloads)]], search)
        if first_call and contender.ours:
            yield _Job(own[:1], Search(), empty_cache=True)


def _run(job: _Job, timeout: float, outcome: Outcome) -> Failure | None:
    """Returns the failure that ended the job's process, if one did."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        environment = {"TRITON_CACHE_DIR": cache} if job.empty_cache else {}
        with Worker(functools.partial(Session, job.cases[0].device), timeout, environment) as worker:
            for number, case in enumerate(job.cases):
                try:
                    seconds = worker.call("first_call", case, job.search)
                except Failure as failure:
                    if "out of memory" in str(failure):
                        return None  # the GPU is shared now; it may fit when it has the GPU to itself
                    lost = [case] if worker.alive else job.cases[number:]
                    outcome.problems.update(dict.fromkeys(lost, f"first call: {failure}"))
                    if not worker.alive:
                        return failure
                else:
                    if job.empty_cache:
                        outcome.first_calls[case] = seconds
    return None


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class _Room:
    """Lets jobs in while their bytes fit. One that is too large runs alone."""

    def __init__(self, capacity: float) -> None:
        self._capacity, self._held = capacity, 0
        self._changed = threading.Condition()

    @contextmanager
    def hold(self, size: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._held or self._held + size <= self._capacity)
            self._held += size
        try:
            yield
        finally:
            with self._changed:
                self._held -= size
                self._changed.notify_all()
