"""Runs a suite's cases: compiles side by side, then checks and times each workload in one process.

Every call into a contender has a deadline. One that hangs or crashes is reported, and the others go on without it.
"""

import functools
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from moe_layer.bench import timing
from moe_layer.bench.cases import Case, Contender, Search
from moe_layer.bench.results import Row, add_ratios
from moe_layer.bench.session import Inspection, Session
from moe_layer.bench.warmup import warm_up
from moe_layer.bench.worker import Failure, OutOfTime, Worker

# Far above honest rounding, far below a wrong index. fp32 leaves room for TF32.
TOLERANCES = {torch.bfloat16: 0.03, torch.float16: 0.01, torch.float32: 0.003}
_FLOPS = {"forward": 1, "backward": 2, "both": 3}
_HOST_BOUND = 0.8  # kernels that fill less of the step are waiting for the host; the power limit explains the rest
_SESSIONS_AHEAD = 4


@dataclass(frozen=True)
class Settings:
    passes: Sequence[str] = ("both",)
    rounds: int = timing.ROUNDS
    steps: int = timing.STEPS
    jobs: int = 1
    timeout: float = 120
    full_search: bool = False
    first_call: bool = False


@dataclass
class _Findings:
    problems: dict[Case, str] = field(default_factory=dict)
    first_calls: dict[Case, float] = field(default_factory=dict)
    late: dict[Contender, str] = field(default_factory=dict)
    inspections: dict[Case, Inspection] = field(default_factory=dict)
    timings: dict[tuple[Case, str], timing.Timing] = field(default_factory=dict)
    kernels: dict[tuple[Case, str], list[timing.Kernel]] = field(default_factory=dict)

    def running(self, cases: Sequence[Case]) -> Iterator[Case]:
        return (case for case in cases if case not in self.problems)


def measure(cases: Sequence[Case], settings: Settings) -> Iterator[list[Row]]:
    """Yields each workload's rows as soon as they are known."""
    obstacles = {case: obstacle for case in cases if (obstacle := case.obstacle())}
    findings = _Findings(problems=dict(obstacles))
    workloads = dict.fromkeys(case.workload for case in cases)
    groups = [[case for case in cases if case.workload == workload] for workload in workloads]

    with ExitStack() as stack:

        def start(group: Sequence[Case]) -> Worker:
            modules = dict.fromkeys(module for case in findings.running(group) for module in case.contender.modules)
            session = functools.partial(Session, group[0].device, tuple(modules))
            return stack.enter_context(Worker(session, settings.timeout))

        ahead = [start(group) for group in groups[:_SESSIONS_AHEAD]]  # they import while the others compile
        _compile(cases, settings, findings)
        for group in groups:
            findings.problems.update({c: findings.late[c.contender] for c in group if c.contender in findings.late})
            worker = ahead.pop(0) if ahead else start(group)
            while not _measure_group(worker, group, settings, findings):
                worker = start(group)
            worker.close()
            rows = [_row(case, passes, findings, case in obstacles) for passes in settings.passes for case in group]
            add_ratios(rows)
            yield rows


def _compile(cases: Sequence[Case], settings: Settings, findings: _Findings) -> None:
    print(f"Compiling in up to {settings.jobs} processes", file=sys.stderr, flush=True)
    start = time.perf_counter()
    outcome = warm_up(
        list(findings.running(cases)),
        jobs=settings.jobs,
        timeout=settings.timeout,
        full_search=settings.full_search,
        first_call=settings.first_call,
    )
    findings.problems.update(outcome.problems)
    findings.first_calls.update(outcome.first_calls)
    print(f"Compiled in {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)


class _SessionLost(Exception):
    pass


def _measure_group(worker: Worker, cases: Sequence[Case], settings: Settings, findings: _Findings) -> bool:
    """False if a contender took the process down before the rounds were over: they start afresh without it."""

    def ask(method: str, case: Case, *args: object) -> Any:
        try:
            return worker.call(method, case, *args)
        except Failure as failure:
            findings.problems[case] = str(failure)
            if isinstance(failure, OutOfTime):
                findings.late[case.contender] = str(failure)
                findings.problems.update({other: str(failure) for other in cases if other.contender == case.contender})
            if not worker.alive:
                raise _SessionLost from None
            return None

    rounds: dict[tuple[Case, str], list[float]] = {}
    try:
        for case in findings.running(cases):
            findings.inspections[case] = ask("prepare", case, Search(settings.full_search))
        for _ in range(settings.rounds):
            for passes in settings.passes:
                for case in findings.running(cases):
                    rounds.setdefault((case, passes), []).append(ask("clock", case, passes, settings.steps))
    except _SessionLost:
        return False

    for passes in settings.passes:
        for case in findings.running(cases):
            findings.timings[case, passes] = timing.Timing(tuple(rounds[case, passes]))
            try:
                findings.kernels[case, passes] = worker.call("kernels", case, passes) if worker.alive else []
            except Failure as failure:  # the profiler's fault, as likely as not: the timing stands
                findings.inspections[case].notes.append(f"no profile: {failure}")
    return True


def _row(case: Case, passes: str, findings: _Findings, unavailable: bool) -> Row:
    workload, contender = case.workload, case.contender
    row = Row(workload.name, workload.shape, contender.name, contender.label, contender.ours)
    row.scope, row.routing, row.passes = case.scope, case.routing, passes
    if case in findings.problems:
        row.status, row.notes = "unavailable" if unavailable else "failed", [findings.problems[case]]
        return row

    inspection, measured = findings.inspections[case], findings.timings[case, passes]
    row.ms, row.spread, row.rounds = measured.ms, measured.spread, list(measured.rounds)
    row.tflops = _FLOPS[passes] * workload.forward_flops / measured.ms / 1e9
    row.kept_mib, row.peak_mib = inspection.memory or (None, None)
    row.repeatable, row.notes = inspection.repeatable, list(inspection.notes)
    row.first_call_s = findings.first_calls.get(case)
    if inspection.errors:
        worst = max(inspection.errors, key=inspection.errors.__getitem__)
        row.errors = {name: min(error, sys.float_info.max) for name, error in inspection.errors.items()}
        row.error = row.errors[worst]
        if row.error > TOLERANCES[workload.dtype]:
            row.status = "wrong"
            row.notes.insert(0, f"WRONG: {worst} is off by {inspection.errors[worst]:.3g}")
    if kernels := findings.kernels.get((case, passes)):
        row.kernels = kernels
        row.kernel_ms, row.launches = sum(k.ms for k in kernels), round(sum(k.calls for k in kernels))
        if case.device.type == "cuda" and row.kernel_ms < _HOST_BOUND * measured.ms:
            row.notes.append(f"its kernels fill {row.kernel_ms / measured.ms:.0%} of the step; the rest is host time")
    return row
