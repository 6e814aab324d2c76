"""Launching a kernel on the right GPU, and what the tile rules need to know of that GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
import triton

from moe_layer.kernels.runtime import relaunch


class Gpu(NamedTuple):
    name: str
    vendor: str  # "cuda", "hip" or "interpreter"
    arch: int | str  # 90 for sm_90; "gfx942"
    sms: int
    shared_memory: int  # bytes that one program may use
    xcds: int = 1

    @property
    def has_tma(self) -> bool:
        return self.vendor == "cuda" and int(self.arch) >= 90


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]


class DryRun(NamedTuple):
    gpu: Gpu
    launches: list[Launch]


Listener = Callable[[Any, tuple[int, ...], tuple[Any, ...]], None]  # a launch's compiled kernel, grid and arguments

_INTERPRETER = Gpu("interpreter", "interpreter", 0, 3, 2**20)
_XCDS = {"gfx942": 8, "gfx950": 8}
_dry_run: ContextVar[DryRun | None] = ContextVar("dry_run", default=None)
_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *arguments: Any, **options: Any) -> None:
    if 0 in grid:
        return
    if (dry := _dry_run.get()) is not None:
        dry.launches.append(Launch(kernel, grid, arguments, options))
    elif not launches_plainly(device):
        with torch.cuda.device(device):  # Triton launches on the current GPU, wherever the tensors are
            launch(kernel, grid, device, *arguments, **options)
    else:
        compiled = relaunch.call(kernel, grid, device.index, arguments, options)
        if (listener := _listener.get()) is not None:
            listener(compiled, grid, arguments)


def launches_plainly(device: torch.device) -> bool:
    """For real, and on the current GPU."""
    return _dry_run.get() is None and (device.type != "cuda" or device.index == torch.cuda.current_device())


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Tells `listener` of every launch that this thread makes."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextlib.contextmanager
def dry_run(gpu: Gpu) -> Iterator[list[Launch]]:
    """Collects the launches that `gpu` would get, instead of making them. Meta tensors will do."""
    dry = DryRun(gpu, [])
    token = _dry_run.set(dry)
    try:
        yield dry.launches
    finally:
        _dry_run.reset(token)


def gpu_of(device: torch.device) -> Gpu:
    dry = _dry_run.get()
    return _gpu(device) if dry is None else dry.gpu


@functools.cache
def _gpu(device: torch.device) -> Gpu:
    if triton.knobs.runtime.interpret:
        return _INTERPRETER
    with torch.cuda.device(device):
        driver = triton.runtime.driver.active
        target = driver.get_current_target()
        properties = driver.utils.get_device_properties(torch.cuda.current_device())
    return Gpu(
        torch.cuda.get_device_name(device),
        target.backend,
        target.arch,
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
        _XCDS.get(target.arch, 1),
    )


# Triton's own versions of these two cost microseconds a call on the host.
def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
