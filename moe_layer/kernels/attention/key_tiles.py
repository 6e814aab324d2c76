"""Tiles of keys, past which queries stream: how the keys' and values' gradients are fed."""

from typing import Any, NamedTuple

from moe_layer.kernels.attention.channels import Channel, fill, new_channel
from moe_layer.kernels.gemm.hopper.gluon import gl, jit
from moe_layer.kernels.gemm.hopper.queue import close, new_queue, post, take
from moe_layer.kernels.gemm.hopper.ring import SIDE, new_barriers


class KeyTile(NamedTuple):
    row: Any  # negative after the last tile
    head: Any
    key: Any
    first_end: Any  # the first query that is too late to see the tile's first key
    last_end: Any  # the same for its last key


class Feed(NamedTuple):
    queue: Any
    own: Any  # keys and values
    queries: Any  # queries, `dout`, `lse` and `delta`
    handed: Any  # from the first consumer to the second


@jit
def new_feed(own, streamed, PLAN: gl.constexpr):
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(128, 16, rank=2)
    blocks = gl.allocate_shared_memory(own[0].dtype, [PLAN.stages[2], SIDE, PLAN.block], LAYOUT)
    handed = Channel((blocks,), new_barriers(PLAN.stages[2], 1), new_barriers(PLAN.stages[2], 1))
    return Feed(new_queue(), new_channel(own, PLAN.stages[0]), new_channel(streamed, PLAN.stages[1]), handed)


@jit
def produce(feed, own, streamed, ends, order, counter, B, S, PLAN: gl.constexpr):
    """Draws a tile only when the last has been loaded: tiles are long, and one claimed early might wait long."""
    tiles_in_row, length = gl.cdiv(S, SIDE), gl.cdiv(S, PLAN.tile_tokens) * PLAN.tile_tokens
    drawn, number, step = gl.atomic_add(counter, 1, sem="relaxed"), 0, 0
    while drawn < B * PLAN.key_heads * tiles_in_row:
        index = gl.load(order + drawn)
        head, row, key = index // tiles_in_row // B, index // tiles_in_row % B, index % tiles_in_row * SIDE
        first_end, last_end = gl.load(ends + row * S + key), gl.load(ends + row * S + gl.minimum(key + SIDE, S) - 1)
        tile = KeyTile(row, head, key, first_end, last_end)
        post(feed.queue, number, tile)
        for i in range(steps_of(tile, PLAN)):
            token, pack = token_of(tile, i, PLAN), head * PLAN.packs + i % PLAN.packs
            corner = (row, token, pack * PLAN.pack, 0)
            statistics = (((row * (PLAN.heads // PLAN.pack) + pack) * length + token) * PLAN.pack,)
            fill(feed.queries, step, streamed, (corner, corner, statistics, statistics))
            if i == 0:  # Not before, since the last tile's keys may be in use for longer than that stage was.
                fill(feed.own, number, own, ((row, key, head, 0), (row, key, head, 0)))
            step += 1
        drawn = gl.atomic_add(counter, 1, sem="relaxed")
        number += 1
    close(feed.queue, number)


@jit
def take_tile(feed, number):
    words = take(feed.queue, number)
    return KeyTile(words[0], words[1], words[2], words[3], words[4])


@jit
def steps_of(tile, PLAN: gl.constexpr):
    return _token_blocks(tile, PLAN) * PLAN.packs


@jit
def token_of(tile, i, PLAN: gl.constexpr):
    """The last queries come first. Neighbouring tiles then read the same ones at nearly the same time, from L2."""
    return tile.key + (_token_blocks(tile, PLAN) - 1 - i // PLAN.packs) * (PLAN.block // PLAN.pack)


@jit
def _token_blocks(tile, PLAN: gl.constexpr):
    """A tile of padding has one, in which all is masked."""
    return gl.maximum(gl.cdiv(tile.last_end - tile.key, PLAN.block // PLAN.pack), 1)
