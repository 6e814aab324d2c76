"""Tiles of queries, past which keys and values stream: how forward and the queries' gradient are fed.

A tile's rows are tokens of a pack of heads, with the heads side by side. So it is short in tokens, and wastes little
on the diagonal. Its first block of keys begins where its first query's span does, so a border wastes nothing.
"""

from typing import Any, NamedTuple

from moe_layer.kernels.attention.channels import fill, new_channel
from moe_layer.kernels.attention.scores import masked, row_numbers
from moe_layer.kernels.gemm.hopper.gluon import gl, jit, mbarrier, prefetch_line, tma_load
from moe_layer.kernels.gemm.hopper.queue import close, new_queue, post, take
from moe_layer.kernels.gemm.hopper.ring import SIDE, wait_until_empty


class QueryTile(NamedTuple):
    row: Any  # negative after the last tile
    pack: Any
    token: Any
    first_key: Any
    last_start: Any  # keys before this one are hidden from some of the queries


class Feed(NamedTuple):
    queue: Any
    own: Any  # each stage has a block for each consumer
    key: Any
    value: Any


@jit
def new_feed(own, key, value, PLAN: gl.constexpr):
    keys, values = new_channel((key,), PLAN.stages[1]), new_channel((value,), PLAN.stages[2])
    return Feed(new_queue(4), new_channel(own, PLAN.stages[0], 2), keys, values)


@jit
def deal_tiles(feed, own, prefetched, starts, counter, B, S, PLAN: gl.constexpr):
    """Draws tiles and loads their own operands, a tile ahead of the consumers.

    Tiles that share keys come one after the other, to find them in L2. Those late in a row are longest, and go first.
    """
    tiles_in_row = gl.cdiv(S, PLAN.tile_tokens)
    index, number = gl.atomic_add(counter, 1, sem="relaxed"), 0
    while index < B * PLAN.key_heads * tiles_in_row * PLAN.packs:
        sequence = index // PLAN.packs // tiles_in_row
        row, pack = sequence // PLAN.key_heads, sequence % PLAN.key_heads * PLAN.packs + index % PLAN.packs
        token = (tiles_in_row - 1 - index // PLAN.packs % tiles_in_row) * PLAN.tile_tokens
        first_key = gl.load(starts + row * S + token)
        last_start = gl.load(starts + row * S + gl.minimum(token + PLAN.tile_tokens, S) - 1)
        post(feed.queue, number, QueryTile(row, pack, token, first_key, last_start))
        if len(prefetched) == 1:
            _prefetch(prefetched[0], row, pack, token, S, PLAN)

        stage = wait_until_empty(feed.own, number)
        full = feed.own.full.index(stage)
        for i in gl.static_range(len(own)):
            mbarrier.expect(full, 2 * own[i].block_type.nbytes)
            for half in gl.static_range(2):
                corner = [row, token + half * SIDE // PLAN.pack, pack * PLAN.pack, 0]
                tma_load(own[i], corner, full, feed.own.buffers[i].index(2 * stage + half))
        index = gl.atomic_add(counter, 1, sem="relaxed")
        number += 1
    close(feed.queue, number)


@jit
def _prefetch(out, row, pack, token, S, PLAN: gl.constexpr):
    """The tile's part of forward's result, into L2."""
    rows = gl.arange(0, 2 * SIDE, gl.BlockedLayout([1], [32], [1], [0]))
    tokens = row * S + gl.minimum(token + rows // PLAN.pack, S - 1)
    out += (tokens.to(gl.int64) * PLAN.heads + pack * PLAN.pack + rows % PLAN.pack) * PLAN.true_value_width
    for column in range(0, PLAN.true_value_width, 64):
        prefetch_line(out + column)


@jit
def stream(feed, channel, descriptor, S, PLAN: gl.constexpr):
    """Keys and values each have a warp, since their stages come free at different times."""
    tile, number, step = take_tile(feed, 0), 0, 0
    while tile.row >= 0:
        for i in range(steps_of(tile, S, PLAN)):
            corner = (tile.row, tile.first_key + i * PLAN.block, tile.pack // PLAN.packs, 0)
            fill(channel, step, (descriptor,), (corner,))
            step += 1
        number += 1
        tile = take_tile(feed, number)


@jit
def take_tile(feed, number):
    words = take(feed.queue, number)
    return QueryTile(words[0], words[1], words[2], words[3], words[4])


@jit
def steps_of(tile, S, PLAN: gl.constexpr):
    """A tile of padding takes one step, in which all is masked."""
    return gl.maximum(gl.cdiv(gl.minimum(tile.token + PLAN.tile_tokens, S) - tile.first_key, PLAN.block), 1)


class Spans(NamedTuple):
    """What each of a consumer's rows sees."""

    first_token: Any
    lows: Any
    highs: Any


@jit
def spans_of(tile, starts, S, PLAN: gl.constexpr, ME: gl.constexpr):
    first_token = tile.token + ME * SIDE // PLAN.pack
    tokens = first_token + row_numbers(PLAN) // PLAN.pack
    return Spans(first_token, gl.load(starts + tile.row * S + tokens, tokens < S, 0), tokens + 1)


@jit
def within_spans(scores, tile, spans, i, PLAN: gl.constexpr):
    left = tile.first_key + i * PLAN.block
    return masked(scores, left, spans.lows, spans.highs, tile.last_start, spans.first_token + 1)


@jit
def statistics_at(tile, S, PLAN: gl.constexpr, ME: gl.constexpr):
    """The offsets of a consumer's rows in a tensor of `Heads.statistics_shape`."""
    sequence, length = tile.row * (PLAN.heads // PLAN.pack) + tile.pack, gl.cdiv(S, PLAN.tile_tokens) * PLAN.tile_tokens
    return (sequence * length + tile.token) * PLAN.pack + ME * SIDE + row_numbers(PLAN)
