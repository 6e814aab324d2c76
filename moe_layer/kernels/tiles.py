"""Which tile a product gets: the user's tuning file, else fixed rules. Nothing is searched on first use."""

import functools

import torch

from moe_layer.kernels import portable
from moe_layer.kernels.gemm import Shape, Tile
from moe_layer.kernels.launch import Card, next_power_of_2
from moe_layer.kernels.tuning import store


@functools.cache
def choose_tile(backend: str, shape: Shape, card: Card) -> Tile:
    return _tuned(card).get((backend, shape)) or default_tile(backend, shape, card)


_tuned = functools.cache(store.load)


def default_tile(backend: str, shape: Shape, card: Card) -> Tile:
    return _hopper_rule(shape) if backend == "hopper" else _portable_rule(shape, card)


def _hopper_rule(shape: Shape) -> Tile:
    if shape.columns <= 128 and shape.dtype.itemsize > 1:  # the FP8 loop is written for 128 × 256
        block_n, stages = 128, 5
    elif shape.load:  # bound by memory: a stage gives way to more stores in flight
        block_n, stages = 256, 3
    else:  # the widest tile loads and gathers the least
        block_n, stages = 256, 4
    return Tile(128, block_n, 64, 4, stages, "cooperative", False, 16)


def _portable_rule(shape: Shape, card: Card) -> Tile:
    reduces_rows = shape.kind == "weight_grad"
    if shape.dtype == torch.float32:
        tile = Tile(64, 64, 32, 4, 3, "grid", False, 8)
    elif card.has_tma and shape.kind == "linear" and shape.a_width <= 2048 and not shape.gathered:
        tile = Tile(128, 256, 64, 8, 3, "flat", True, 8)  # a short product must overlap its stores with the next tile
    elif card.has_tma and reduces_rows and shape.load:
        tile = Tile(128, 128, 64, 4, 3, "grid", True, 8)  # all stores: several programs share a processor
    elif card.has_tma and reduces_rows and shape.gathered:
        tile = Tile(128, 256, 64, 8, 5, "persistent", True, 8)  # indices loaded inside the loop take up a stage
    elif card.has_tma:
        tile = Tile(128, 256, 64, 8, 4, "grid", True, 8)
    elif card.vendor == "hip":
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
    while portable.shared_memory(tile, shape) > card.shared_memory:
        if tile.stages > 3 or (tile.block_k == 32 and tile.stages > 2):
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.block_n > 128 or tile.block_k == 32:
            tile = tile._replace(block_n=tile.block_n // 2)
        else:
            tile = tile._replace(block_k=32)
    return tile
