"""The kernel families, by the name of their backend. A new one needs a record here, and its name in `core.backends`."""

from collections.abc import Callable
from typing import NamedTuple

from moe_layer.kernels.gemm import portable, portable_rules
from moe_layer.kernels.gemm.hopper import rules as hopper_rules
from moe_layer.kernels.gemm.plan import Gemm, Shape, Tile
from moe_layer.kernels.runtime.launch import Gpu


class KernelFamily(NamedTuple):
    schedules: tuple[str, ...]
    supports: Callable[[Gemm], bool]  # if not, the portable kernels take the GEMM
    default_tile: Callable[[Shape, Gpu], Tile]
    is_legal: Callable[[Tile, Shape, Gpu], bool]  # the results are right, and the tile fits the GPU
    cycles: Callable[[Tile, Shape, list[int], Gpu], float]  # estimated for groups of these sizes, to rank tiles
    run: Callable[[Gemm, Tile, Gpu], None]


PORTABLE = "triton"
FAMILIES = {
    PORTABLE: KernelFamily(
        schedules=portable.SCHEDULES,
        supports=lambda gemm: gemm.extras.a_scales is None,
        default_tile=portable_rules.default_tile,
        is_legal=portable_rules.is_legal,
        cycles=portable_rules.cycles,
        run=portable.run,
    ),
    "hopper": KernelFamily(
        schedules=hopper_rules.SCHEDULES,
        supports=hopper_rules.supports,
        default_tile=hopper_rules.default_tile,
        is_legal=hopper_rules.is_legal,
        cycles=hopper_rules.cycles,
        run=hopper_rules.run,
    ),
}
