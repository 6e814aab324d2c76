"""The queries' gradient. On the way it finds each query's `delta`, the dot product of its `out` and its `dout`."""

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
    as_weights,
    capped,
    start_scores,
    start_sum,
    store_result,
    zeros,
)
from moe_layer.kernels.gemm.hopper.gluon import gl, jit, tma_store_wait, warpgroup_mma_wait
from moe_layer.kernels.gemm.hopper.ring import SIDE, as_matrix, by_rows, new_blocks, release, wait_until_full
from moe_layer.kernels.gemm.plan import kernel_name


@jit(repr=kernel_name, do_not_specialize=["B", "S"])
def query_grad_kernel(query, key, value, dout, dq, out, lse, delta, starts, counter, scale, B, S, PLAN: gl.constexpr):
    feed = new_feed((query, dout), key, value, PLAN)
    first_staging, second_staging = new_blocks(dq, PLAN.staging), new_blocks(dq, PLAN.staging)
    gl.warp_specialize(
        [
            (_consume, (feed, dq, first_staging, out, lse, delta, starts, scale, S, PLAN, 0)),
            (_consume, (feed, dq, second_staging, out, lse, delta, starts, scale, S, PLAN, 1)),
            (deal_tiles, (feed, (query, dout), (out,), starts, counter, B, S, PLAN)),
            (stream, (feed, feed.key, key, S, PLAN)),
            (stream, (feed, feed.value, value, S, PLAN)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )
    close_feed(feed)


@jit
def _consume(feed, dq, staging, out, lses, deltas, starts, scale, S, PLAN: gl.constexpr, ME: gl.constexpr):
    keys, values = feed.key.buffers[0], feed.value.buffers[0]
    tile, number, first_step = take_tile(feed, 0), 0, 0
    while tile.row >= 0:
        spans, steps = spans_of(tile, starts, S, PLAN, ME), steps_of(tile, S, PLAN)
        result, lse = _result_of(tile, out, S, PLAN, ME), gl.load(lses + statistics_at(tile, S, PLAN, ME))
        mine = 2 * wait_until_full(feed.own, number) + ME
        query, dout = feed.own.buffers[0].index(mine), feed.own.buffers[1].index(mine)
        products = as_matrix(dout, SIDE, PLAN.value_width).load(result.type.layout).to(gl.float32) * result
        delta = gl.convert_layout(gl.sum(products, 1), lse.type.layout)
        gl.store(deltas + statistics_at(tile, S, PLAN, ME), delta)

        total = zeros(PLAN.width)
        for i in range(steps):
            step = first_step + i
            stage = wait_until_full(feed.key, step)
            value_stage = wait_until_full(feed.value, step)
            scoring = start_scores(query, keys.index(stage), PLAN)
            grading = start_scores(dout, values.index(value_stage), PLAN)
            scores, factor = capped(warpgroup_mma_wait(1, deps=(scoring,)), scale, PLAN)
            slopes = gl.exp2(within_spans(scores, tile, spans, i, PLAN) * factor - lse[:, None])
            if PLAN.softcap is not None:
                slopes *= 1 - scores * scores
            keep_order(feed.value, step)
            probability_grads, slopes = warpgroup_mma_wait(0, deps=(grading, slopes))
            weights = as_weights(slopes * (probability_grads - delta[:, None]), total, dq.dtype)
            summing = start_sum(weights, keys.index(stage), total, PLAN)
            release(feed.value, step)
            if i == steps - 1:
                release(feed.own, number)
            total, weights = warpgroup_mma_wait(0, deps=(summing, weights))
            release(feed.key, step)

        first_step += steps
        number += 1
        store_result(dq, total * scale, tile.row, spans.first_token, tile.pack * PLAN.pack, staging)
        tile = take_tile(feed, number)
    tma_store_wait(0)


@jit
def _result_of(tile, out, S, PLAN: gl.constexpr, ME: gl.constexpr):
    """From [B, S, heads, width], straight into registers, since shared memory has no room for it."""
    rows, columns = by_rows(SIDE, PLAN.value_width)
    first_token = tile.token + ME * SIDE // PLAN.pack
    out += ((tile.row * S + first_token).to(gl.int64) * PLAN.heads + tile.pack * PLAN.pack) * PLAN.true_value_width
    offsets = (rows // PLAN.pack * PLAN.heads + rows % PLAN.pack) * PLAN.true_value_width
    inside = (first_token + rows // PLAN.pack < S)[:, None]
    if PLAN.true_value_width < PLAN.value_width:
        inside &= (columns < PLAN.true_value_width)[None, :]
    return gl.load(out + offsets[:, None] + columns[None, :], inside, 0.0)
