"""The worker's side of the harness: it holds one workload's trials, and measures what it is told to."""

import contextlib
import importlib
import math
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.bench import timing
from moe_layer.bench.cases import Case, Search, Trial

_PROFILED_STEPS = 3


class Inspection(NamedTuple):
    errors: dict[str, float]  # of the output and each gradient
    repeatable: bool | None
    memory: timing.Memory | None
    notes: list[str]


class Session:
    def __init__(self, device: torch.device, modules: Iterable[str] = ()) -> None:
        self._trials: dict[Case, Trial] = {}
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
            torch.cuda.synchronize()
        for module in modules:
            with contextlib.suppress(Exception):  # the contender that needs it will report it
                importlib.import_module(module)

    def first_call(self, case: Case, search: Search) -> float:
        """Seconds for one forward and backward, compiling included."""
        trial = case.contender.build(case, search)
        timing.synchronize(case.device)
        start = time.perf_counter()
        trial.backward(trial.forward())
        timing.synchronize(case.device)
        return time.perf_counter() - start

    def prepare(self, case: Case, search: Search) -> Inspection:
        """Builds the trial, and measures all but its speed."""
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trial = case.contender.build(case, search)
            results = _results(trial)
        notes = list(trial.notes)
        if case.contender.ours:  # a slower path says so
            notes += dict.fromkeys(str(warning.message) for warning in caught if warning.category is UserWarning)
        inspection = Inspection({}, None, None, notes)
        if trial.expected is not None:
            repeatable = all(map(torch.equal, results, _results(trial)))
            errors = _errors(results, trial.expected())
            del results
            memory = timing.memory(trial.forward, trial.backward, case.device)
            inspection = Inspection(errors, repeatable, memory, notes)
        self._trials[case] = trial
        return inspection

    def clock(self, case: Case, passes: str, steps: int) -> float:
        trial = self._trials[case]
        if passes == "backward":
            return timing.clock_backward(trial.forward, trial.backward, case.device, steps=steps)
        return timing.clock(_step(trial, passes), case.device, steps=steps)

    def kernels(self, case: Case, passes: str) -> list[timing.Kernel]:
        trial = self._trials[case]
        if passes == "backward":
            outputs = [trial.forward() for _ in range(_PROFILED_STEPS + 1)]
            return timing.kernel_times(lambda: trial.backward(outputs.pop()), case.device, steps=_PROFILED_STEPS)
        return timing.kernel_times(_step(trial, passes), case.device, steps=_PROFILED_STEPS)


def _step(trial: Trial, passes: str) -> timing.Step:
    return trial.forward if passes == "forward" else lambda: trial.backward(trial.forward())


def _results(trial: Trial) -> list[Tensor]:
    output = trial.forward()
    return [output.detach(), *trial.backward(output)]


def _errors(results: Sequence[Tensor], expected: Mapping[str, Tensor]) -> dict[str, float]:
    return {name: _relative_error(got, want) for got, (name, want) in zip(results, expected.items(), strict=True)}


def _relative_error(got: Tensor, want: Tensor) -> float:
    """‖got − want‖ / ‖want‖, and infinite for NaN."""
    if got.shape != want.shape:
        return math.inf
    error = float((got - want).norm() / want.norm().clamp(min=torch.finfo(want.dtype).tiny))
    return error if math.isfinite(error) else math.inf
