"""The keys' and values' gradients. One program sums each, so they repeat bit for bit.

Both consumers work on the same 64 keys, and each holds one gradient. The first scores keys against queries, finds the
probabilities, and sums `dout` with them. The second scores values against `dout`, takes over the probabilities to find
the logits' gradients, and sums queries with those. So each multiplies twice in a step, and no product is repeated.
"""

from typing import Any, NamedTuple

from moe_layer.kernels.attention.channels import close_feed, keep_order
from moe_layer.kernels.attention.key_tiles import new_feed, produce, steps_of, take_tile, token_of
from moe_layer.kernels.attention.scores import (
    as_weights,
    capped,
    masked,
    row_numbers,
    start_scores,
    start_sum,
    store_result,
    zeros,
)
from moe_layer.kernels.gemm.hopper.gluon import barrier, gl, jit, mbarrier, tma_store_wait, warpgroup_mma_wait
from moe_layer.kernels.gemm.hopper.ring import SIDE, new_blocks, release, wait_until_empty, wait_until_full
from moe_layer.kernels.gemm.plan import kernel_name

_VALUES, _KEYS = gl.constexpr(0), gl.constexpr(1)  # whose gradient a consumer holds


class _Job(NamedTuple):
    tile: Any
    number: Any
    first_step: Any
    own: Any  # the block of keys or of values that this consumer scores
    lows: Any  # for each key, the rows of queries that see it
    highs: Any
    scale: Any


@jit(repr=kernel_name, do_not_specialize=["B", "S"])
def key_value_grad_kernel(
    query, key, value, dout, lse, delta, dk, dv, ends, order, counter, scale, B, S, PLAN: gl.constexpr
):
    own, streamed = (key, value), (query, dout, lse, delta)
    feed = new_feed(own, streamed, PLAN)
    value_staging, key_staging = new_blocks(dv, PLAN.staging), new_blocks(dk, PLAN.staging)
    gl.warp_specialize(
        [
            (_consume, (feed, dv, value_staging, ends, scale, S, PLAN, _VALUES)),
            (_consume, (feed, dk, key_staging, ends, scale, S, PLAN, _KEYS)),
            (produce, (feed, own, streamed, ends, order, counter, B, S, PLAN)),
        ],
        [4, 1],
        [232, 40],
    )
    close_feed(feed)


@jit
def _consume(feed, result, staging, ends, scale, S, PLAN: gl.constexpr, ME: gl.constexpr):
    tile, number, first_step = take_tile(feed, 0), 0, 0
    while tile.row >= 0:
        keys = tile.key + row_numbers(PLAN)
        highs = gl.load(ends + tile.row * S + keys, keys < S, 0) * PLAN.pack
        own = feed.own.buffers[ME].index(wait_until_full(feed.own, number))
        job = _Job(tile, number, first_step, own, keys * PLAN.pack, highs, scale)
        total = zeros(PLAN.width if ME == _KEYS else PLAN.value_width)
        if PLAN.stages[1] > 2:
            total = _sum_overlapped(total, feed, job, PLAN, ME)
        else:
            total = _sum_step_by_step(total, feed, job, PLAN, ME)
        store_result(result, total * scale if ME == _KEYS else total, tile.row, tile.key, tile.head, staging)
        first_step += steps_of(tile, PLAN)
        number += 1
        tile = take_tile(feed, number)
    tma_store_wait(0)


@jit
def _sum_overlapped(total, feed, job, PLAN: gl.constexpr, ME: gl.constexpr):
    """The tensor cores sum one block while the next block's weights are found. That holds two stages at a time."""
    scored, summed, steps = feed.queries.buffers[ME], feed.queries.buffers[1 - ME], steps_of(job.tile, PLAN)
    stage = wait_until_full(feed.queries, job.first_step)
    scoring = start_scores(job.own, scored.index(stage), PLAN)
    weights = as_weights(_weigh(scoring, 0, feed, job, 0, stage, PLAN, ME), total, summed.dtype)
    for i in range(1, steps):
        step, last_stage = job.first_step + i, stage
        stage = wait_until_full(feed.queries, step)
        scoring = start_scores(job.own, scored.index(stage), PLAN)
        summing = start_sum(weights, summed.index(last_stage), total, PLAN)
        unrounded = _weigh(scoring, 1, feed, job, i, stage, PLAN, ME)
        if ME == _KEYS:  # The other has just waited for a block to hand over.
            keep_order(feed.queries, step)
        total, unrounded, weights = warpgroup_mma_wait(0, deps=(summing, unrounded, weights))
        release(feed.queries, step - 1)
        weights = as_weights(unrounded, total, summed.dtype)
    release(feed.own, job.number)
    total, weights = warpgroup_mma_wait(0, deps=(start_sum(weights, summed.index(stage), total, PLAN), weights))
    release(feed.queries, job.first_step + steps - 1)
    return total


@jit
def _sum_step_by_step(total, feed, job, PLAN: gl.constexpr, ME: gl.constexpr):
    """For wide heads, which have room for only two stages."""
    scored, summed, steps = feed.queries.buffers[ME], feed.queries.buffers[1 - ME], steps_of(job.tile, PLAN)
    for i in range(steps):
        stage = wait_until_full(feed.queries, job.first_step + i)
        scoring = start_scores(job.own, scored.index(stage), PLAN)
        weights = as_weights(_weigh(scoring, 0, feed, job, i, stage, PLAN, ME), total, summed.dtype)
        summing = start_sum(weights, summed.index(stage), total, PLAN)
        if i == steps - 1:
            release(feed.own, job.number)
        total, weights = warpgroup_mma_wait(0, deps=(summing, weights))
        release(feed.queries, job.first_step + i)
    return total


@jit
def _weigh(scoring, LATER_PRODUCTS: gl.constexpr, feed, job, i, stage, PLAN: gl.constexpr, ME: gl.constexpr):
    """What the step's block is summed with. All else that this needs is read while the scores are on their way."""
    step, handed, like = job.first_step + i, feed.handed.buffers[0], zeros(PLAN.block)
    if ME == _VALUES:
        lse = feed.queries.buffers[2].index(stage).load(gl.SliceLayout(0, like.type.layout))
        scores, factor = capped(warpgroup_mma_wait(LATER_PRODUCTS, deps=(scoring,)), job.scale, PLAN)
        left, diagonal = token_of(job.tile, i, PLAN) * PLAN.pack, (job.tile.key + SIDE - 1) * PLAN.pack
        seen = masked(scores, left, job.lows, job.highs, diagonal, job.tile.first_end * PLAN.pack)
        probabilities = gl.exp2(seen * factor - lse[None, :])
        slopes = probabilities if PLAN.softcap is None else probabilities * (1 - scores * scores)
        slot = wait_until_empty(feed.handed, step)
        handed.index(slot).store(slopes.to(handed.dtype))
        barrier()
        mbarrier.arrive(feed.handed.full.index(slot))
        return probabilities
    else:
        delta = feed.queries.buffers[3].index(stage).load(gl.SliceLayout(0, like.type.layout))
        slopes = handed.index(wait_until_full(feed.handed, step)).load(like.type.layout)
        probability_grads = warpgroup_mma_wait(LATER_PRODUCTS, deps=(scoring,))
        barrier()
        release(feed.handed, step)
        return slopes.to(gl.float32) * (probability_grads - delta[None, :])
