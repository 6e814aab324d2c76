"""Runs a GEMM on a weight in whatever form it is stored."""

from collections.abc import Callable

from moe_layer.core.types import PLAIN, Weight
from moe_layer.kernels.gemm.plan import Gemm


def run_on_weight(gemm: Gemm, weight: Weight, transposed: bool, run: Callable[[Gemm], None]) -> None:
    """`gemm.b` becomes `weight`, or its transpose for dgrad."""
    if weight.format != PLAIN:
        raise ValueError(f"the kernels cannot read weights in the format {weight.format!r}")
    run(gemm._replace(b=weight.data.mT if transposed else weight.data))
