"""Hands each GEMM to a kernel family, with its tile."""

import functools
import warnings

from moe_layer.kernels.gemm.families import FAMILIES, PORTABLE
from moe_layer.kernels.gemm.plan import Gemm, Tile
from moe_layer.kernels.gemm.tiles import choose_tile
from moe_layer.kernels.runtime.launch import Gpu, gpu_of


def run(gemm: Gemm, backend: str) -> None:
    if gemm.groups.rows == 0 or gemm.a.numel() == 0:
        if gemm.out is not None and (gemm.accumulate is None or gemm.unset):
            gemm.out.zero_()
            if gemm.extras.earlier is not None:
                gemm.out.copy_(gemm.extras.earlier.as_strided(gemm.out.shape, gemm.out.stride()))
        return
    gpu, family = gpu_of(gemm.a.device), family_for(gemm, backend)
    run_with_tile(gemm, family, choose_tile(family, gemm.shape, gpu), gpu)


def family_for(gemm: Gemm, backend: str) -> str:
    if FAMILIES[backend].supports(gemm):
        return backend
    if not FAMILIES[PORTABLE].supports(gemm):
        raise ValueError(f"the FP8 GEMM {gemm.name} needs operands whose rows start on 16 bytes")
    report_fallback()
    return PORTABLE


def run_with_tile(gemm: Gemm, backend: str, tile: Tile, gpu: Gpu) -> None:
    FAMILIES[backend].run(gemm, tile, gpu)


@functools.cache
def report_fallback() -> None:
    warnings.warn(
        "moe_layer uses its slower portable kernels: the Hopper kernels need widths that are multiples of 8, and "
        "operands that are contiguous along one axis and start on 16 bytes",
        stacklevel=2,
    )
