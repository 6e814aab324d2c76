"""Which tile a GEMM gets: the user's tuning file, else its kernel family's rule. Nothing is searched on first use."""

import functools

from moe_layer.kernels.gemm import tuning_store
from moe_layer.kernels.gemm.families import FAMILIES
from moe_layer.kernels.gemm.plan import Shape, Tile
from moe_layer.kernels.runtime.launch import Gpu


@functools.cache
def choose_tile(backend: str, shape: Shape, gpu: Gpu) -> Tile:
    return _tuned(gpu).get((backend, shape)) or default_tile(backend, shape, gpu)


_tuned = functools.cache(tuning_store.load)


def default_tile(backend: str, shape: Shape, gpu: Gpu) -> Tile:
    return FAMILIES[backend].default_tile(shape, gpu)
