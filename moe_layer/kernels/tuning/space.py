"""Which tiles are worth compiling: the legal ones within the user's ranges, ranked by a cost model."""

import itertools
from typing import NamedTuple

from moe_layer.kernels import portable
from moe_layer.kernels.gemm import PART_WIDTH, Shape, Tile
from moe_layer.kernels.launch import Card, cdiv

# Rows and columns that keep a multiplier's accumulator within 128 registers a thread.
_HOPPER_BLOCKS = {
    "cooperative": {(128, 128), (128, 256), (256, 128)},
    "pingpong": {(64, 128), (64, 256), (128, 128)},
}


class Ranges(NamedTuple):
    """The values to try for each field of a `Tile`."""

    block_m: tuple[int, ...] = (64, 128, 256)
    block_n: tuple[int, ...] = (64, 128, 256)
    block_k: tuple[int, ...] = (32, 64)
    warps: tuple[int, ...] = (4, 8)
    stages: tuple[int, ...] = (2, 3, 4, 5, 6)
    schedule: tuple[str, ...] = tuple(dict.fromkeys([*portable.SCHEDULES, *_HOPPER_BLOCKS]))
    tma: tuple[bool, ...] = (False, True)
    band: tuple[int, ...] = (16,)


def is_legal(backend: str, tile: Tile, shape: Shape, card: Card) -> bool:
    """Whether the kernels are right with this tile, and it fits the card's shared memory and registers."""
    if tile.band < 1 or tile.stages < 1:
        return False
    if backend == "hopper":
        from moe_layer.kernels.hopper.kernel import staging_blocks

        # The saved product comes through the ring, by async copy, to two multipliers that each take one part.
        if shape.kind == "activation_grad" and (tile.schedule == "pingpong" or tile.block_m != 128 or tile.tma):
            return False
        return (
            (tile.block_m, tile.block_n) in _HOPPER_BLOCKS.get(tile.schedule, ())
            and (tile.block_k, tile.warps) == (64, 4)
            and tile.stages >= 2
            and staging_blocks(tile, card) >= 1
            and (shape.gathered or not tile.tma)
        )
    blocks = (tile.block_m, tile.block_n, tile.block_k)
    return (
        tile.schedule in portable.SCHEDULES
        and all(block in (32, 64, 128, 256) for block in blocks)
        and tile.block_n >= min(PART_WIDTH.value, shape.columns)
        and tile.warps in (2, 4, 8, 16)
        and tile.block_m * tile.block_n <= 128 * 32 * tile.warps
        and (card.has_tma or not tile.tma)
        and portable.shared_memory(tile, shape) <= card.shared_memory
    )


def candidates(backend: str, shape: Shape, sizes: list[int], card: Card, ranges: Ranges, count: int) -> list[Tile]:
    """The `count` most promising tiles for groups of these sizes.

    The model cannot rank schedules against each other, so each schedule's best comes before any second best.
    """
    tiles = [tile for tile in map(Tile._make, itertools.product(*ranges)) if is_legal(backend, tile, shape, card)]
    tiles.sort(key=lambda tile: estimated_cycles(backend, tile, shape, sizes, card))
    families: dict[tuple[str, bool], list[Tile]] = {}
    for tile in tiles:
        families.setdefault((tile.schedule, tile.tma), []).append(tile)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*families.values()))
    return [tile for tile in in_turn if tile is not None][:count]


def estimated_cycles(backend: str, tile: Tile, shape: Shape, sizes: list[int], card: Card) -> float:
    """Compute, load and store time on one processor. The rates are a Hopper's; only their ratios matter."""
    flops_per_cycle, loaded_per_cycle, stored_per_cycle, latency = 8192 / shape.dtype.itemsize, 64, 32, 1500
    itemsize, n_tiles = shape.dtype.itemsize, cdiv(shape.columns, tile.block_n)
    if shape.kind == "weight_grad":
        per_expert = cdiv(shape.a_width, tile.block_m) * n_tiles
        tiles, steps = len(sizes) * per_expert, sum(cdiv(size, tile.block_k) for size in sizes) * per_expert
        multiplied = 1.0
    else:
        row_tiles = max(sum(cdiv(size, tile.block_m) for size in sizes), 1)
        tiles, steps = row_tiles * n_tiles, row_tiles * n_tiles * cdiv(shape.a_width, tile.block_k)
        granule = 64 if backend == "hopper" else tile.block_m
        multiplied = sum(cdiv(size, granule) * granule for size in sizes) / (row_tiles * tile.block_m)

    compute = 2 * tile.block_m * tile.block_n * tile.block_k * multiplied / flops_per_cycle
    load = (tile.block_m + tile.block_n) * tile.block_k * itemsize / loaded_per_cycle
    step = max(compute, load, latency / max(tile.stages - 1, 1)) + load / 4 + 20  # loads also cost power
    traffic = {"activate": 1.5, "activation_grad": 5}.get(shape.kind, 1)
    store = traffic * tile.block_m * tile.block_n * itemsize / stored_per_cycle
    exposed = {"pingpong": 0.1, "cooperative": 0.2 if tile.block_m == 128 else 0.5, "flat": 0.5}.get(tile.schedule, 1.0)
    per_tile = steps / tiles * step + store * exposed
    copy = 2 * sum(sizes) * shape.a_width * itemsize / (16 * card.processors) if backend == "hopper" and tile.tma else 0
    return cdiv(tiles, card.processors) * per_tile + copy
