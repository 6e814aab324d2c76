"""The portable kernels' tiles: which is the default, which are legal, and what each costs."""

import torch

from moe_layer.kernels.gemm import portable
from moe_layer.kernels.gemm.cost import estimated_cycles
from moe_layer.kernels.gemm.plan import PART_WIDTH, Shape, Tile
from moe_layer.kernels.runtime.launch import Gpu, next_power_of_2


def default_tile(shape: Shape, gpu: Gpu) -> Tile:
    reduces_rows = shape.kind == "weight_grad"
    if shape.dtype == torch.float32:
        tile = Tile(64, 64, 32, 4, 3, "grid", False, 8)
    elif gpu.has_tma and shape.kind == "linear" and shape.a_width <= 2048 and not shape.gathered:
        tile = Tile(128, 256, 64, 8, 3, "flat", True, 8)  # a short GEMM must overlap its stores with the next tile
    elif gpu.has_tma and reduces_rows and shape.load:
        tile = Tile(128, 128, 64, 4, 3, "grid", True, 8)  # all stores: several programs share a SM
    elif gpu.has_tma and reduces_rows and shape.gathered:
        tile = Tile(128, 256, 64, 8, 5, "persistent", True, 8)  # indices loaded inside the loop take up a stage
    elif gpu.has_tma:
        tile = Tile(128, 256, 64, 8, 4, "grid", True, 8)
    elif gpu.vendor == "hip":
        tile = Tile(128, 128, 64, 8, 2, "grid", False, 8)
    else:
        tile = Tile(128, 128, 64, 4 if shape.kind in ("linear", "weight_grad") else 8, 4, "grid", False, 8)

    def no_larger(block: int, size: int, least: int) -> int:
        return min(block, max(next_power_of_2(size), least))

    block_m = no_larger(tile.block_m, shape.a_width if reduces_rows else 2 * shape.load or tile.block_m, 32)
    block_n = no_larger(tile.block_n, shape.columns, 32)
    block_k = tile.block_k if reduces_rows else no_larger(tile.block_k, shape.a_width, 32)
    warps = tile.warps if block_m * block_n >= 128 * 128 else 4
    tile = tile._replace(block_m=block_m, block_n=block_n, block_k=block_k, warps=warps)
    while portable.shared_memory(tile, shape) > gpu.shared_memory:
        if tile.stages > 3 or (tile.block_k == 32 and tile.stages > 2):
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.block_n > 128 or tile.block_k == 32:
            tile = tile._replace(block_n=tile.block_n // 2)
        else:
            tile = tile._replace(block_k=32)
    return tile


def is_legal(tile: Tile, shape: Shape, gpu: Gpu) -> bool:
    return (
        all(block in (32, 64, 128, 256) for block in (tile.block_m, tile.block_n, tile.block_k))
        and tile.block_n >= min(PART_WIDTH.value, shape.columns)
        and tile.warps in (2, 4, 8, 16)
        and tile.block_m * tile.block_n <= 128 * 32 * tile.warps
        and (gpu.has_tma or not tile.tma)
        and portable.shared_memory(tile, shape) <= gpu.shared_memory
    )


def cycles(tile: Tile, shape: Shape, sizes: list[int], gpu: Gpu) -> float:
    exposed = 0.5 if tile.schedule == "flat" else 1.0
    return estimated_cycles(tile, shape, sizes, gpu, row_granule=tile.block_m, exposed_stores=exposed)
