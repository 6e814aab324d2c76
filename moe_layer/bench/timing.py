"""How every benchmark measures: time in interleaved rounds, memory, kernels, and the machine."""

import gc
import platform
import statistics
import time
from collections.abc import Callable, Hashable, Mapping
from importlib import metadata
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from moe_layer import __version__

ROUNDS = 5
STEPS = 15
SETTLING_SECONDS = 0.2
MIB = 2**20

Step = Callable[[], object]
Name = TypeVar("Name", bound=Hashable)


class Timing(NamedTuple):
    rounds: tuple[float, ...]  # ms a step, in each round

    @property
    def ms(self) -> float:
        return statistics.median(self.rounds)

    @property
    def spread(self) -> float:
        """The slowest round less the fastest, over the median."""
        return (max(self.rounds) - min(self.rounds)) / self.ms


class Memory(NamedTuple):
    """MiB beyond what was allocated before the step: inputs and weights do not count."""

    kept: float  # between forward and backward, without the output
    peak: float  # the output and the gradients included


class Kernel(NamedTuple):
    name: str
    calls: float  # a step
    ms: float  # a step, all calls together


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def settle(step: Step, device: torch.device) -> None:
    """Steps that are not timed. A GPU's clock takes a while to follow the power that they draw: without them, a
    contender that comes after a frugal one would gain 5% or more."""
    end = time.perf_counter() + (SETTLING_SECONDS if device.type == "cuda" else 0)
    while True:
        step()
        synchronize(device)
        if time.perf_counter() >= end:
            return


def clock(step: Step, device: torch.device, *, steps: int = STEPS) -> float:
    """One round: ms a step, host time included."""
    settle(step, device)
    collecting = gc.isenabled()
    gc.disable()  # as timeit does: a full collection takes longer than a small round
    try:
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize(device)
        return (time.perf_counter() - start) * 1e3 / steps
    finally:
        if collecting:
            gc.enable()


def clock_backward(
    forward: Callable[[], Tensor], backward: Callable[[Tensor], object], device: torch.device, *, steps: int = STEPS
) -> float:
    """One round of whole steps, of which only the backward counts."""
    marks = []

    def mark() -> Any:
        if device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
        return event

    def step() -> None:
        output, start = forward(), mark()
        backward(output)
        marks.append((start, mark()))

    clock(step, device, steps=steps)
    spans = [start.elapsed_time(end) if device.type == "cuda" else (end - start) * 1e3 for start, end in marks[-steps:]]
    return statistics.fmean(spans)


def interleaved(
    contenders: Mapping[Name, Step], device: torch.device, *, rounds: int = ROUNDS, steps: int = STEPS
) -> dict[Name, Timing]:
    """Times the contenders in turn, round after round, so that a GPU's drifting clock slows them all alike."""
    times: dict[Name, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, step in contenders.items():
            times[name].append(clock(step, device, steps=steps))
    return {name: Timing(tuple(values)) for name, values in times.items()}


def memory(forward: Callable[[], Tensor], backward: Callable[[Tensor], object], device: torch.device) -> Memory | None:
    """Runs `backward(forward())` once. None on the CPU, whose allocator keeps no count."""
    kept = 0

    def step() -> None:
        nonlocal kept
        before = torch.cuda.memory_allocated(device)
        output = forward()
        kept = torch.cuda.memory_allocated(device) - before - output.nbytes
        backward(output)

    peak = peak_memory(step, device)
    return None if peak is None else Memory(kept / MIB, peak)


def peak_memory(step: Step, device: torch.device) -> float | None:
    """The most MiB that one step holds beyond what was allocated before it. None on the CPU."""
    if device.type != "cuda":
        return None
    gc.collect()
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    step()
    return (torch.cuda.max_memory_allocated(device) - before) / MIB


def kernel_times(step: Step, device: torch.device, *, steps: int = 3) -> list[Kernel]:
    """A step's kernels (operators, on the CPU) in the order of their first launch.

    Call it after all timing: a process that has been profiled launches more slowly.
    """
    on_gpu = device.type == "cuda"
    step()
    synchronize(device)
    with profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU], acc_events=True) as profiler:
        for _ in range(steps):
            step()
        synchronize(device)
    microseconds: dict[str, list[float]] = {}
    for event in sorted(profiler.events(), key=lambda event: event.time_range.start):
        if not on_gpu:
            microseconds.setdefault(event.name, []).append(event.self_cpu_time_total)
        elif event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            microseconds.setdefault(event.name, []).append(event.time_range.elapsed_us())
    return [Kernel(name, len(each) / steps, sum(each) / steps / 1e3) for name, each in microseconds.items()]


def environment(device: torch.device, *packages: str) -> dict[str, str]:
    """The GPU, and the versions of our stack and of those `packages` that are installed."""
    facts = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
        "python": platform.python_version(),
        "moe_layer": __version__,
        "torch": str(torch.__version__),
    }
    for package in ("triton", *packages):
        if installed := next(iter(metadata.distributions(name=package)), None):
            facts[package] = installed.version
    return facts


def describe(facts: Mapping[str, str]) -> str:
    """An `environment` on one line."""
    return ", ".join(value if name == "device" else f"{name} {value}" for name, value in facts.items())
