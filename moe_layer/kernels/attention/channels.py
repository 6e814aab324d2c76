"""Shared memory that one group of warps fills and others read. Each channel is a ring, as in the GEMMs."""

from typing import Any, NamedTuple

from moe_layer.kernels.gemm.hopper.gluon import gl, jit, mbarrier, tma_load
from moe_layer.kernels.gemm.hopper.ring import new_barriers, new_blocks, retire, wait_until_empty, wait_until_full


class Channel(NamedTuple):
    buffers: Any  # a tuple. Each has a block for every stage.
    full: Any
    empty: Any


@jit
def new_channel(descriptors, STAGES: gl.constexpr, BLOCKS: gl.constexpr = 1):
    """Each stage holds so many BLOCKS of each descriptor, and both consumers release it."""
    buffers = ()
    for i in gl.static_range(len(descriptors)):
        buffers += (new_blocks(descriptors[i], STAGES * BLOCKS),)  # type: ignore[assignment]
    return Channel(buffers, new_barriers(STAGES, len(descriptors)), new_barriers(STAGES, 2))


@jit
def close_feed(feed):
    """A feed is a queue of tiles, and then channels."""
    retire(feed.queue.posted)
    retire(feed.queue.taken)
    for i in gl.static_range(1, len(feed)):
        retire(feed[i].full)
        retire(feed[i].empty)


@jit
def keep_order(channel, step):
    """Waits again for a stage that is held. ptxas would move the next wait for the tensor cores ahead of the arithmetic
    that should run beside them, but it moves nothing across this loop."""
    wait_until_full(channel, step)


@jit
def fill(channel, step, descriptors, coordinates):
    stage = wait_until_empty(channel, step)
    full = channel.full.index(stage)
    for i in gl.static_range(len(descriptors)):
        mbarrier.expect(full, descriptors[i].block_type.nbytes)
        tma_load(descriptors[i], coordinates[i], full, channel.buffers[i].index(stage))
