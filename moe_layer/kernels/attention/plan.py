"""The constants that each attention kernel is compiled with. None depends on B or S."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from moe_layer.kernels.runtime.launch import next_power_of_2

QUERY_ROWS = 128  # of a tile of queries, which has a row for each of its tokens and heads
KEY_ROWS = 64
SUBTILE = 64  # columns of a result that are stored at a time
WIDEST_RESULT = 256  # columns that the registers of a consumer hold
_LARGEST_PACK = 8


class Heads(NamedTuple):
    queries: int
    keys: int
    width: int  # of queries and keys
    value_width: int

    @classmethod
    def of(cls, query: Tensor, value: Tensor) -> "Heads":
        return cls(int(query.shape[1]), int(value.shape[1]), int(query.shape[3]), int(value.shape[3]))

    @property
    def pack(self) -> int:
        """How many query heads share a tile. They must share their keys."""
        return math.gcd(self.queries // self.keys, _LARGEST_PACK)

    def statistics_shape(self, B: int, S: int) -> tuple[int, int, int, int]:
        """Of one number for each query, in the order of the tiles' rows. Whole tiles need no masks."""
        tokens = QUERY_ROWS // self.pack
        return B, self.queries // self.pack, (S + tokens - 1) // tokens * tokens, self.pack


class Tuning(NamedTuple):
    block: int  # rows that stream past the tile in each step
    stages: tuple[int, int, int]  # of each channel, in the order of the kernel's `Feed`
    staging: int  # subtiles that a consumer can store at once


@dataclass(frozen=True)
class Plan:
    name: str
    heads: int
    key_heads: int
    pack: int
    width: int  # a power of two. TMA fills the rest of a narrower head with zeros.
    value_width: int
    true_value_width: int
    softcap: float | None

    block: int
    stages: tuple[int, int, int]
    staging: int

    @property
    def packs(self) -> int:
        """How many packs of query heads share a head of keys."""
        return self.heads // self.key_heads // self.pack

    @property
    def tile_tokens(self) -> int:
        return QUERY_ROWS // self.pack


# By kernel, and by the padded width of the wider head. From 128 on, they fill an H100's shared memory.
TUNINGS = {
    "attention": {
        64: Tuning(128, (2, 4, 4), 1),
        128: Tuning(128, (1, 2, 3), 2),
        256: Tuning(64, (1, 2, 2), 2),
        512: Tuning(32, (1, 2, 1), 1),
    },
    "attention_dq": {
        64: Tuning(128, (2, 4, 4), 1),
        128: Tuning(64, (1, 4, 4), 2),
        256: Tuning(32, (1, 2, 2), 2),
    },
    "attention_dkv": {
        64: Tuning(128, (2, 4, 2), 1),
        128: Tuning(64, (2, 4, 2), 1),
        256: Tuning(64, (1, 2, 2), 1),
    },
}


@functools.cache
def plan_for(name: str, heads: Heads, softcap: float | None) -> Plan:
    width, value_width = (max(next_power_of_2(each), SUBTILE) for each in (heads.width, heads.value_width))
    tuning = TUNINGS[name][max(width, value_width)]
    return Plan(name, heads.queries, heads.keys, heads.pack, width, value_width, heads.value_width, softcap, *tuning)
