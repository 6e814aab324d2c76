"""What a grouped GEMM is: `Gemm` on the host, and `Plan`, its compile-time half, in the kernels."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from moe_layer.core.precision import allows_tf32
from moe_layer.core.types import Activation
from moe_layer.kernels.gemm.schedule import Groups
from moe_layer.kernels.runtime.launch import Gpu, cdiv, next_power_of_2

PART_WIDTH = tl.constexpr(64)  # no tile is narrower, unless it spans all the columns


class Extras(NamedTuple):
    """A GEMM's optional operands, all contiguous. Row r belongs to pair `pair_of_row[r]`."""

    gather: Tensor | None = None  # row r reads a[gather[r] // top_k], or zeros if that is negative
    scatter: Tensor | None = None  # row r goes to out[scatter[r]], or nowhere if that is negative
    bias: Tensor | None = None
    pair_of_row: Tensor | None = None
    scale: Tensor | None = None  # the routing weights, by pair
    saved: Tensor | None = None  # what "activate" kept: its GEMM, gate half first
    scale_grad: Tensor | None = None  # [R, scale_parts(I)]: each row's, in parts to be summed
    a_scales: Tensor | None = None  # the scales of FP8 operands, and of `quantised`
    b_scales: Tensor | None = None
    quantised_scales: Tensor | None = None
    earlier: Tensor | None = None  # fp32, laid out as a weight gradient's `out` is, and added before that is rounded


class Tail(NamedTuple):
    """A second, short GEMM that goes into the same accumulator: a low-rank update, never merged."""

    a: Tensor  # [R, r], in expert order
    b: Tensor  # [E, N, r], transposed in memory if the main weights are


class Gemm(NamedTuple):
    """One GEMM over ragged groups of rows. With p = a · b[e]ᵀ for the rows of expert e, by `kind`:

    linear           out = (p + bias) · scale
    activate         out = activation(p), and hidden = p, for backward
    activation_grad  p is the activation's gradient: hidden = the gradient of `saved`, and out = the activation
    weight_grad      out[e] = aᵀ · b, both being rows

    `quantised` is `activate`'s result in FP8. A result that is None is not stored.
    """

    name: str  # as profilers show it
    kind: str
    groups: Groups
    a: Tensor  # contiguous
    b: Tensor  # weights [E, N, depth] with any strides, or contiguous rows
    out: Tensor | None
    extras: Extras = Extras()
    top_k: int = 1
    hidden: Tensor | None = None
    activation: Activation = Activation()
    pre_mul: bool = False
    tail: Tail | None = None
    quantised: Tensor | None = None
    accumulate: float | None = None  # a weight gradient, times this, is added to an fp32 `out`
    unset: bool = False  # that `out` holds nothing yet, and counts as zeros

    @property
    def shape(self) -> "Shape":
        columns = self.b.shape[1]
        rows_per_group = self.groups.usual_size
        load = 32 if rows_per_group <= 32 else 256 if rows_per_group <= 256 else 0
        return Shape(self.kind, self.a.dtype, self.a.shape[1], columns, self.extras.gather is not None, load)


class Shape(NamedTuple):
    """All that the choice of a tile may depend on."""

    kind: str
    dtype: torch.dtype
    a_width: int  # the depth of the GEMM, or the rows of a weight gradient
    columns: int
    gathered: bool
    load: int  # the mean rows per group are at most this: 32, 256, or 0 for more. Coarse, to bound compilations


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    schedule: str  # portable: "grid", "persistent" or "flat"; Hopper: "cooperative" or "pingpong"
    tma: bool  # portable: use descriptors; Hopper: copy gathered rows first, so that TMA can load them
    band: int  # the raster group: row tiles that are walked together. Tuning files hold it under this name


@dataclass(frozen=True, eq=False)
class Plan:
    """A kernel's constants. Token counts are not among them."""

    name: str
    kind: str
    a_width: int
    columns: int  # of the GEMM
    width: int  # of `out`: half the columns, where an activation has a gate
    hidden_width: int
    b_strides: tuple[int, ...]
    out_strides: tuple[int, ...]
    top_k: int

    block_m: int
    block_n: int
    block_k: int
    subtile: int  # columns that the epilogue handles at a time
    stages: int
    schedule: str
    band: int
    m_tiles: int
    n_tiles: int
    tiles_per_slot: int
    scale_parts: int
    xcds: int

    activation: str
    limit: float
    gated: bool
    interleaved: bool
    paired_columns: bool  # a tile is half gate columns and half up columns, far apart in the weights
    pre_mul: bool
    approximate_sigmoid: bool
    precision: str
    fp8: bool  # the operands are moved as 16-bit pairs, and `a_width` counts those
    accumulate: float | None
    unset: bool
    tail: "Plan | None"

    @property
    def steps(self) -> int:
        """Along the depth of a GEMM over rows, without its tail. The last may be short."""
        return cdiv(self.a_width, self.block_k)

    @property
    def unroll(self) -> int:
        """The most steps, up to a few, that divide a tile's depth evenly."""
        return max(count for count in range(1, 6) if self.steps % count == 0)

    @property
    def saved_subtiles(self) -> int:
        """How many subtiles of the saved GEMM a tile reads."""
        return self.block_n // self.subtile * (1 + self.gated) if self.kind == "activation_grad" else 0

    @property
    def loops_over_subtiles(self) -> bool:
        """Unrolled for two consumers, the longer activations' gradients outgrow the instruction cache."""
        return self.schedule == "cooperative" and self.activation not in ("swiglu", "relu2")

    @property
    def b_transposed(self) -> bool:
        return self.b_strides[-1] != 1

    @property
    def out_transposed(self) -> bool:
        return self.out_strides[-1] != 1


_plans: dict[tuple[Any, ...], Plan] = {}


def plan_for(gemm: Gemm, tile: Tile, gpu: Gpu, subtile: int) -> Plan:
    """Equal plans are one object, which Triton can then look up by identity."""
    tf32 = allows_tf32(gemm.a.dtype)
    out_strides = gemm.out.stride() if gemm.kind == "weight_grad" and gemm.out is not None else (1,)
    b_strides = (1,) if gemm.kind == "weight_grad" else gemm.b.stride()
    fp8, tail = gemm.extras.a_scales is not None, None
    if gemm.tail is not None:
        short = tile._replace(block_k=min(tile.block_k, max(next_power_of_2(gemm.tail.a.shape[1]), 16)))
        tail = plan_for(gemm._replace(a=gemm.tail.a, b=gemm.tail.b, top_k=1, tail=None), short, gpu, subtile)
    key: tuple[Any, ...] = (
        *gemm[:2],
        gemm.a.dtype,
        gemm.a.shape[1],
        gemm.b.shape[1],
        b_strides,
        out_strides,
        gemm.top_k,
    )
    key += (gemm.activation, gemm.pre_mul, tile, gpu, subtile, tf32, fp8, gemm.accumulate, gemm.unset, tail)
    if (plan := _plans.get(key)) is not None:
        return plan

    a_width, columns, activation = gemm.a.shape[1], gemm.b.shape[1], gemm.activation
    halved = gemm.kind == "activate" and activation.gated
    width = columns // 2 if halved else columns
    m_tiles, n_tiles = cdiv(a_width, tile.block_m) if gemm.kind == "weight_grad" else 1, cdiv(columns, tile.block_n)
    _plans[key] = Plan(
        name=gemm.name,
        kind=gemm.kind,
        a_width=a_width,
        columns=columns,
        width=width,
        hidden_width=activation.up_width(width),
        b_strides=b_strides,
        out_strides=out_strides,
        top_k=gemm.top_k,
        block_m=tile.block_m,
        block_n=tile.block_n,
        block_k=tile.block_k,
        subtile=min(subtile, tile.block_n // 2 if halved else tile.block_n),
        stages=tile.stages,
        schedule=tile.schedule,
        band=tile.band,
        m_tiles=m_tiles,
        n_tiles=n_tiles,
        tiles_per_slot=m_tiles * n_tiles,
        scale_parts=scale_parts(columns),
        xcds=gpu.xcds,
        activation=activation.name,
        limit=activation.limit,
        gated=activation.gated,
        interleaved=activation.interleaved,
        paired_columns=halved and not activation.interleaved,
        pre_mul=gemm.pre_mul,
        # One instruction for two, with an error far below bf16's rounding.
        approximate_sigmoid=gpu.vendor == "cuda" and (fp8 or gemm.a.dtype == torch.bfloat16),
        precision="tf32" if tf32 and (gpu.vendor == "cuda" or gpu.arch == "gfx942") else "ieee",
        fp8=fp8,
        accumulate=gemm.accumulate,
        unset=gemm.unset,
        tail=tail,
    )
    return _plans[key]


def scale_parts(width: int) -> int:
    """The most column tiles that `width` columns can take."""
    return cdiv(width, PART_WIDTH.value)


def table_for(gemm: Gemm, tile: Tile) -> Tensor:
    return gemm.groups.by_size() if gemm.kind == "weight_grad" else gemm.groups.row_tiles(tile.block_m)


def hidden_halves(gemm: Gemm) -> tuple[Tensor | None, Tensor | None]:
    """`hidden` as gate and up matrices; only its gradient keeps an interleaved layout, to match the weights."""
    hidden, activation = gemm.hidden, gemm.activation
    if hidden is None or not activation.gated or (activation.interleaved and gemm.kind == "activation_grad"):
        return hidden, None
    gate, up = hidden.chunk(2, 1)
    return gate, up


def kernel_name(specialization: Any) -> str:
    return f"moe_{specialization.constants['PLAN'].name}"


def kernel_work(grid: Any, metadata: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """FLOPs and bytes for Triton's profiler, which alone calls this, as it waits for the device."""
    plan, table = arguments["PLAN"], arguments["table"]
    entries = table[1 : 1 + int(table[0, 0])].unique(dim=0)
    rows = int((entries[:, 2] - entries[:, 1]).sum())
    size = getattr(arguments["a"], "base", arguments["a"]).element_size()
    results = (arguments["out"], arguments["gate"], arguments["up"])
    if plan.kind == "weight_grad":
        row_elements = plan.columns
    else:
        row_elements = plan.width * sum(result is not None for result in results)
        if plan.kind == "activation_grad":
            row_elements += plan.hidden_width + plan.width * plan.interleaved
    depth = plan.a_width + (plan.tail.a_width if plan.tail else 0)
    if arguments.get("quantised") is not None:
        row_elements += plan.width // 2
    elements = rows * (depth + row_elements) + len(entries) * depth * plan.columns
    bits, flops = (8, 4) if plan.fp8 else (8 * size, 2)
    return {"name": metadata.name, f"flops{bits}": flops * rows * depth * plan.columns, "bytes": size * elements}
