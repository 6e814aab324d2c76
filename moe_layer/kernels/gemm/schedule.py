"""Which tile a program works on. The tables are built on the device, so the host never learns the group sizes.

A table is a header (the number of slots, and a counter that the Hopper kernels draw tiles from), then one entry
(expert, first row, end row, the expert's first slot) per slot. GEMMs over rows have a slot per row tile; weight
gradients have one per expert, largest first, so that all SMs finish together. Every slot stands for
`tiles_per_slot` consecutive tile numbers.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from moe_layer.kernels.runtime.launch import cdiv, launch, next_power_of_2


@dataclass(eq=False)
class Groups:
    """Ragged groups of rows, one for each expert, with their tile tables made on first use."""

    offsets: Tensor  # [E + 1]
    rows: int  # a bound on offsets[E]
    usual_size: int  # of a group, which the choice of a tile goes by
    first_row: int = 0  # rows before this one, and from `rows` on, are left out
    spare_sms: int = 0  # a persistent kernel leaves so many to the collectives that run beside it
    _tables: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    @classmethod
    def filling(cls, offsets: Tensor, rows: int) -> "Groups":
        """Groups that usually take up about all of the rows."""
        return cls(offsets, rows, rows // (offsets.shape[0] - 1))

    @property
    def count(self) -> int:
        return self.offsets.shape[0] - 1

    def within_rows(self, start: int, stop: int) -> "Groups":
        return self if (start, stop) == (self.first_row, self.rows) else replace(self, first_row=start, rows=stop)

    def of_experts(self, start: int, stop: int) -> "Groups":
        """These experts alone, numbered from 0. Their rows keep their numbers."""
        return replace(self, offsets=self.offsets[start : stop + 1])

    def row_tiles(self, block_m: int) -> Tensor:
        return self._built(block_m)[0]

    def by_size(self) -> Tensor:
        return self._built(next(iter(self._tables), 128))[1]

    def _built(self, block_m: int) -> tuple[Tensor, Tensor]:
        if block_m not in self._tables:
            rows, E = self.rows - self.first_row, self.count
            slots = cdiv(rows, block_m) + min(E, rows)
            both = self.offsets.new_empty(2 + slots + E, 4)
            tables = both[: 1 + slots], both[1 + slots :]
            arguments = self.offsets, *tables, self.first_row, self.rows, E, next_power_of_2(E), block_m
            launch(moe_tile_tables, (E,), self.offsets.device, *arguments, num_warps=1)
            self._tables[block_m] = tables
        return self._tables[block_m]


def checked_offsets(offsets: Tensor, rows: int) -> Tensor:
    """A caller's offsets, forced to rise and to stay within the rows."""
    return offsets.clamp(0, rows).cummax(0).values.to(torch.int32)


@triton.jit
def _clamped(offsets, mask, low, high):
    return tl.minimum(tl.maximum(tl.load(offsets, mask, 0), low), high)


@triton.jit(do_not_specialize=["low", "high"])
def moe_tile_tables(
    offsets, row_tiles, by_size, low, high, E: tl.constexpr, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr
):
    expert = tl.program_id(0)
    start, end = _clamped(offsets + expert, True, low, high), _clamped(offsets + expert + 1, True, low, high)
    other = tl.arange(0, EXPERTS)
    sizes = _clamped(offsets + other + 1, other < E, low, high) - _clamped(offsets + other, other < E, low, high)

    first = tl.sum(tl.where(other < expert, tl.cdiv(sizes, BLOCK_M), 0))
    count = tl.cdiv(end - start, BLOCK_M)
    for done in range(0, count, 32):
        slot = done + tl.arange(0, 32)
        _write_entries(row_tiles, first + slot, slot < count, expert, start, end, first)

    ahead = (sizes > end - start) | ((sizes == end - start) & (other < expert))
    rank = tl.sum(ahead.to(tl.int32))
    _write_entries(by_size, rank, True, expert, start, end, rank)
    if expert == E - 1:
        tl.store(row_tiles, first + count)
        tl.store(by_size, E)
        tl.store(row_tiles + 1, 0)
        tl.store(by_size + 1, 0)


@triton.jit
def _write_entries(table, slot, mask, expert, start, end, first):
    entry = table + 4 * (slot + 1)
    tl.store(entry, expert, mask)
    tl.store(entry + 1, start, mask)
    tl.store(entry + 2, end, mask)
    tl.store(entry + 3, first, mask)


class Work(NamedTuple):
    """Tile (m, n) of one expert's result."""

    expert: tl.tensor
    start: tl.tensor  # the expert's rows
    end: tl.tensor
    m: tl.tensor
    n: tl.tensor


@triton.jit
def tile_count(table, PLAN: tl.constexpr):
    return tl.load(table) * PLAN.tiles_per_slot


@triton.jit
def read_entry(table, tile, PLAN: tl.constexpr):
    entry = table + 4 * (tile // PLAN.tiles_per_slot + 1)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def locate(entry, tile, PLAN: tl.constexpr):
    """Walks an expert's tiles in raster groups of `band` row tiles, down and then across.

    Neighbouring tiles then share operands in L2.
    """
    expert, start, end, first = entry
    m_tiles = PLAN.m_tiles if PLAN.kind == "weight_grad" else (end - start + PLAN.block_m - 1) // PLAN.block_m
    local = tile - first * PLAN.tiles_per_slot
    top = local // (PLAN.band * PLAN.n_tiles) * PLAN.band
    height = tl.minimum(m_tiles - top, PLAN.band)
    within = local % (PLAN.band * PLAN.n_tiles)
    return Work(expert, start, end, top + within % height, within // height)


@triton.jit
def keep_on_xcd(program, count, XCDS: tl.constexpr):
    """AMD deals programs out to its XCDs in turn, and each has its own L2: give each a run of neighbours."""
    xcd = program % XCDS
    return xcd * (count // XCDS) + tl.minimum(xcd, count % XCDS) + program // XCDS
