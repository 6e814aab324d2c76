"""Which tiles are worth compiling: the legal ones within the user's ranges, ranked by a cost model."""

import itertools
from typing import NamedTuple

from moe_layer.kernels.gemm.families import FAMILIES
from moe_layer.kernels.gemm.plan import Shape, Tile
from moe_layer.kernels.runtime.launch import Gpu

_SCHEDULES = tuple(schedule for family in FAMILIES.values() for schedule in family.schedules)


class Ranges(NamedTuple):
    """The values to try for each field of a `Tile`."""

    block_m: tuple[int, ...] = (64, 128, 256)
    block_n: tuple[int, ...] = (64, 128, 256)
    block_k: tuple[int, ...] = (32, 64)
    warps: tuple[int, ...] = (4, 8)
    stages: tuple[int, ...] = (2, 3, 4, 5, 6)
    schedule: tuple[str, ...] = _SCHEDULES
    tma: tuple[bool, ...] = (False, True)
    band: tuple[int, ...] = (16,)


def is_legal(backend: str, tile: Tile, shape: Shape, gpu: Gpu) -> bool:
    """Whether the kernels are right with this tile, and it fits the GPU's shared memory and registers."""
    family = FAMILIES[backend]
    return min(tile.band, tile.stages) >= 1 and tile.schedule in family.schedules and family.is_legal(tile, shape, gpu)


def candidates(backend: str, shape: Shape, sizes: list[int], gpu: Gpu, ranges: Ranges, count: int) -> list[Tile]:
    """The `count` most promising tiles for groups of these sizes.

    The model cannot rank schedules against each other, so each schedule's best comes before any second best.
    """
    tiles = [tile for tile in map(Tile._make, itertools.product(*ranges)) if is_legal(backend, tile, shape, gpu)]
    tiles.sort(key=lambda tile: FAMILIES[backend].cycles(tile, shape, sizes, gpu))
    by_schedule: dict[tuple[str, bool], list[Tile]] = {}
    for tile in tiles:
        by_schedule.setdefault((tile.schedule, tile.tma), []).append(tile)
    in_turn = itertools.chain.from_iterable(itertools.zip_longest(*by_schedule.values()))
    return [tile for tile in in_turn if tile is not None][:count]
