"""A rough model of a GEMM's time, good enough to choose which tiles are worth compiling."""

from moe_layer.kernels.gemm.plan import Shape, Tile
from moe_layer.kernels.runtime.launch import Gpu, cdiv


def estimated_cycles(
    tile: Tile, shape: Shape, sizes: list[int], gpu: Gpu, *, row_granule: int, exposed_stores: float
) -> float:
    """Compute, load and store time on one SM. The rates are a Hopper's; only their ratios matter.

    An expert's rows are multiplied `row_granule` at a time, and the main loop fails to hide `exposed_stores` of the
    epilogue.
    """
    flops_per_cycle, loaded_per_cycle, stored_per_cycle, latency = 8192 / shape.dtype.itemsize, 64, 32, 1500
    itemsize, n_tiles = shape.dtype.itemsize, cdiv(shape.columns, tile.block_n)
    if shape.kind == "weight_grad":
        per_expert = cdiv(shape.a_width, tile.block_m) * n_tiles
        tiles, steps = len(sizes) * per_expert, sum(cdiv(size, tile.block_k) for size in sizes) * per_expert
        multiplied = 1.0
    else:
        row_tiles = max(sum(cdiv(size, tile.block_m) for size in sizes), 1)
        tiles, steps = row_tiles * n_tiles, row_tiles * n_tiles * cdiv(shape.a_width, tile.block_k)
        multiplied = sum(cdiv(size, row_granule) * row_granule for size in sizes) / (row_tiles * tile.block_m)

    compute = 2 * tile.block_m * tile.block_n * tile.block_k * multiplied / flops_per_cycle
    load = (tile.block_m + tile.block_n) * tile.block_k * itemsize / loaded_per_cycle
    step = max(compute, load, latency / max(tile.stages - 1, 1)) + load / 4 + 20  # loads also cost power
    traffic = {"activate": 1.5, "activation_grad": 5}.get(shape.kind, 1)
    store = traffic * tile.block_m * tile.block_n * itemsize / stored_per_cycle
    return cdiv(tiles, gpu.sms) * (steps / tiles * step + store * exposed_stores)
