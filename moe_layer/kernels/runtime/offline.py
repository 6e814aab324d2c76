"""Compiling for a GPU without touching one. The only file that stands in for Triton's driver."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from moe_layer.kernels.runtime.launch import Gpu, Launch


class _AbsentDriver:
    def __init__(self, gpu: Gpu) -> None:
        self.target = GPUTarget(gpu.vendor, gpu.arch, 64 if gpu.vendor == "hip" else 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> str:
        return str(self.target)  # Triton keys its kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0


def compile_for(gpu: Gpu, launch: Launch) -> Any:
    """Compiles into Triton's disk cache. The process can launch nothing afterwards, so use one of its own."""
    triton.runtime.driver.set_active(_AbsentDriver(gpu))
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
