"""Which GEMMs and tiles the Hopper kernels take. This file does not need Gluon, so any Triton can import it."""

import importlib
import sys

from moe_layer.kernels.gemm import descriptors
from moe_layer.kernels.gemm.cost import estimated_cycles
from moe_layer.kernels.gemm.plan import Gemm, Shape, Tile
from moe_layer.kernels.runtime.launch import Gpu

_BLOCK_BYTES = 2 * 64 * 64
_RESERVED = 3072  # barriers, FP8 scales, and the compiler's scratch
# Rows and columns that keep a consumer's accumulator within 128 registers a thread.
_TILE_SIZES = {
    "cooperative": {(128, 128), (128, 256), (256, 128)},
    "pingpong": {(64, 128), (64, 256), (128, 128)},
}
SCHEDULES = tuple(_TILE_SIZES)


def supports(gemm: Gemm) -> bool:
    """TMA and async copies move 16 bytes at a time."""
    for operand in (gemm.a, gemm.b, gemm.out, gemm.hidden, *(gemm.tail or ())):
        if operand is not None and not descriptors.suits_tma(operand):
            return False
    return gemm.a.shape[1] % 8 == 0 and gemm.b.shape[1] % 8 == 0


def run(gemm: Gemm, tile: Tile, gpu: Gpu) -> None:
    name = f"{__package__}.kernel"  # imported late, because another Triton's Gluon may not take it
    (sys.modules.get(name) or importlib.import_module(name)).run(gemm, tile, gpu)


def default_tile(shape: Shape, gpu: Gpu) -> Tile:
    if shape.columns <= 128 and shape.dtype.itemsize > 1:  # the FP8 loop is written for 128 × 256
        block_n, stages = 128, 5
    elif shape.load:  # bound by memory: a stage gives way to more stores in flight
        block_n, stages = 256, 3
    else:  # the widest tile loads and gathers the least
        block_n, stages = 256, 4
    return Tile(128, block_n, 64, 4, stages, "cooperative", False, 16)


def is_legal(tile: Tile, shape: Shape, gpu: Gpu) -> bool:
    # The saved pre-activation comes through the ring, by async copy, to two consumers that each take one part.
    if shape.kind == "activation_grad" and (tile.schedule == "pingpong" or tile.block_m != 128 or tile.tma):
        return False
    return (
        (tile.block_m, tile.block_n) in _TILE_SIZES[tile.schedule]
        and (tile.block_k, tile.warps) == (64, 4)
        and tile.stages >= 2
        and staging_blocks(tile, gpu) >= 1
        and (shape.gathered or not tile.tma)
    )


def staging_blocks(tile: Tile, gpu: Gpu) -> int:
    """How many subtiles each consumer can have on their way out. A tile that leaves room for none does not fit."""
    ring = tile.stages * (tile.block_m + tile.block_n) // 64 * _BLOCK_BYTES
    return min((gpu.shared_memory - _RESERVED - ring) // (2 * _BLOCK_BYTES), 4)


def cycles(tile: Tile, shape: Shape, sizes: list[int], gpu: Gpu) -> float:
    exposed = 0.1 if tile.schedule == "pingpong" else 0.2 if tile.block_m == 128 else 0.5
    gather_first = 2 * sum(sizes) * shape.a_width * shape.dtype.itemsize / (16 * gpu.sms) if tile.tma else 0
    return estimated_cycles(tile, shape, sizes, gpu, row_granule=64, exposed_stores=exposed) + gather_first
