"""Compiling for a card without touching one. The only file that stands in for Triton's driver."""

from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from moe_layer.kernels.launch import Card, Launch


class _AbsentDriver:
    def __init__(self, card: Card) -> None:
        self.target = GPUTarget(card.vendor, card.arch, 64 if card.vendor == "hip" else 32)

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_current_device(self) -> str:
        return str(self.target)  # Triton keys its kernels by device

    def get_current_stream(self, device: str) -> int:
        return 0


def compile_for(card: Card, launch: Launch) -> Any:
    """Compiles into Triton's disk cache. The process can launch nothing afterwards, so use one of its own."""
    triton.runtime.driver.set_active(_AbsentDriver(card))
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
