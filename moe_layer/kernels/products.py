"""Hands each product to a family of kernels, with its tile."""

import functools
import importlib
import sys
import warnings
from types import ModuleType

from moe_layer.kernels import portable
from moe_layer.kernels.gemm import Gemm, Tile
from moe_layer.kernels.launch import Card, card_of
from moe_layer.kernels.tiles import choose_tile


def run(gemm: Gemm, backend: str) -> None:
    if gemm.groups.rows == 0 or gemm.a.numel() == 0:
        if gemm.out is not None:
            gemm.out.zero_()
        return
    card, family = card_of(gemm.a.device), family_for(gemm, backend)
    run_with_tile(gemm, family, choose_tile(family, gemm.shape, card), card)


def family_for(gemm: Gemm, backend: str) -> str:
    if backend == "hopper":
        if _hopper().can_run(gemm):
            return "hopper"
        if gemm.extras.a_scales is not None:
            raise ValueError(f"the FP8 product {gemm.name} needs operands whose rows start on 16 bytes")
        report_fallback()
    return "triton"


def run_with_tile(gemm: Gemm, backend: str, tile: Tile, card: Card) -> None:
    (_hopper() if backend == "hopper" else portable).run(gemm, tile, card)


def _hopper() -> ModuleType:
    """Imported late, because another Triton's Gluon may not take it."""
    name = "moe_layer.kernels.hopper.kernel"
    return sys.modules.get(name) or importlib.import_module(name)


@functools.cache
def report_fallback() -> None:
    warnings.warn(
        "moe_layer uses its slower portable kernels: the Hopper kernels need widths that are multiples of 8, and "
        "operands that are contiguous along one axis and start on 16 bytes",
        stacklevel=2,
    )
