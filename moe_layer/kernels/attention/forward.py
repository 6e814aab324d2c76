"""Forward: a running softmax over the blocks of keys. A sink is the state that it starts from."""

from moe_layer.kernels.attention.channels import close_feed, keep_order
from moe_layer.kernels.attention.query_tiles import (
    deal_tiles,
    new_feed,
    spans_of,
    statistics_at,
    steps_of,
    stream,
    take_tile,
    within_spans,
)
from moe_layer.kernels.attention.scores import (
    LOG2_E,
    as_weights,
    capped,
    row_numbers,
    scale_rows,
    start_scores,
    start_sum,
    store_result,
    zeros,
)
from moe_layer.kernels.gemm.hopper.gluon import gl, jit, tma_store_wait, warpgroup_mma_wait
from moe_layer.kernels.gemm.hopper.ring import new_blocks, release, wait_until_full
from moe_layer.kernels.gemm.plan import kernel_name

_NO_SINK = gl.constexpr(-1e30)  # finite, so that a query that sees nothing gets zeros


@jit(repr=kernel_name, do_not_specialize=["B", "S"])
def forward_kernel(query, key, value, out, lse, starts, sinks, counter, scale, B, S, PLAN: gl.constexpr):
    feed = new_feed((query,), key, value, PLAN)
    first_staging, second_staging = new_blocks(out, PLAN.staging), new_blocks(out, PLAN.staging)
    inputs = (starts,) if sinks is None else (starts, sinks)
    gl.warp_specialize(
        [
            (_consume, (feed, out, first_staging, lse, inputs, scale, S, PLAN, 0)),
            (_consume, (feed, out, second_staging, lse, inputs, scale, S, PLAN, 1)),
            (deal_tiles, (feed, (query,), (), starts, counter, B, S, PLAN)),
            (stream, (feed, feed.key, key, S, PLAN)),
            (stream, (feed, feed.value, value, S, PLAN)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
    close_feed(feed)


@jit
def _consume(feed, out, staging, lse, inputs, scale, S, PLAN: gl.constexpr, ME: gl.constexpr):
    keys, values = feed.key.buffers[0], feed.value.buffers[0]
    tile, number, first_step = take_tile(feed, 0), 0, 0
    while tile.row >= 0:
        spans, steps = spans_of(tile, inputs[0], S, PLAN, ME), steps_of(tile, S, PLAN)
        heads = tile.pack * PLAN.pack + row_numbers(PLAN) % PLAN.pack
        peak = gl.full_like(heads, _NO_SINK, dtype=gl.float32)
        if len(inputs) == 2:
            peak = gl.maximum(peak, gl.load(inputs[1] + heads).to(gl.float32) * LOG2_E)
        mass, total = gl.full_like(peak, 1), zeros(PLAN.value_width)

        query = feed.own.buffers[0].index(2 * wait_until_full(feed.own, number) + ME)
        stage = wait_until_full(feed.key, first_step)
        scores = warpgroup_mma_wait(0, deps=(start_scores(query, keys.index(stage), PLAN),))
        release(feed.key, first_step)
        shares, peak, mass, decay = _softmax_step(scores, peak, mass, tile, spans, 0, scale, PLAN)
        weights = as_weights(shares, total, out.dtype)

        # The tensor cores sum one block's values while the next block's exponentials are taken.
        for i in range(1, steps):
            step = first_step + i
            stage = wait_until_full(feed.key, step)
            scoring = start_scores(query, keys.index(stage), PLAN)
            summing = start_sum(weights, values.index(wait_until_full(feed.value, step - 1)), total, PLAN)
            scores = warpgroup_mma_wait(1, deps=(scoring,))
            release(feed.key, step)
            shares, peak, mass, decay = _softmax_step(scores, peak, mass, tile, spans, i, scale, PLAN)
            keep_order(feed.value, step - 1)
            total, shares, weights = warpgroup_mma_wait(0, deps=(summing, shares, weights))
            release(feed.value, step - 1)
            weights = as_weights(shares, total, out.dtype)
            total = scale_rows(total, decay)

        release(feed.own, number)
        first_step += steps
        stage = wait_until_full(feed.value, first_step - 1)
        summing = start_sum(weights, values.index(stage), total, PLAN)
        number += 1
        upcoming = take_tile(feed, number)
        total, weights = warpgroup_mma_wait(0, deps=(summing, weights))
        release(feed.value, first_step - 1)
        store_result(out, scale_rows(total, 1 / mass), tile.row, spans.first_token, tile.pack * PLAN.pack, staging)
        gl.store(lse + statistics_at(tile, S, PLAN, ME), peak + gl.log2(mass))
        tile = upcoming
    tma_store_wait(0)


@jit
def _softmax_step(scores, peak, mass, tile, spans, i, scale, PLAN: gl.constexpr):
    """`peak` is the largest logit so far, and `mass` the sum of 2 ** (logit - peak). Earlier sums shrink by `decay`."""
    scores, factor = capped(scores, scale, PLAN)
    scores = within_spans(scores, tile, spans, i, PLAN)
    new_peak = gl.maximum(peak, gl.max(scores, 1) * factor)
    shares, decay = gl.exp2(scores * factor - new_peak[:, None]), gl.exp2(peak - new_peak)
    return shares, new_peak, mass * decay + gl.sum(shares, 1), decay
