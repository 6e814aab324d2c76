"""Which tile comes next. The producer draws it from a counter that all programs share, and posts it for the others.

Tiles that share an operand have neighbouring numbers, so they then start together and find it in L2. With a fixed
share of the tiles, programs drift apart and read it from memory again.
"""

from typing import Any, NamedTuple

from moe_layer.kernels.gemm.hopper.gluon import barrier, gl, jit, mbarrier
from moe_layer.kernels.gemm.hopper.ring import PLAIN_LAYOUT, new_barriers
from moe_layer.kernels.gemm.schedule import Work

_SLOTS = gl.constexpr(4)
_WORDS = gl.constexpr(8)  # a `Work`, padded


class Queue(NamedTuple):
    slots: Any
    posted: Any
    taken: Any


@jit
def new_queue(TAKERS: gl.constexpr = 2):
    slots = gl.allocate_shared_memory(gl.int32, [_SLOTS, _WORDS], PLAIN_LAYOUT)
    return Queue(slots, new_barriers(_SLOTS, 1), new_barriers(_SLOTS, TAKERS))


@jit
def draw(table, tiles):
    """A program starts on the tile of its own number, and draws after each. The last draw resets the counter."""
    drawn = gl.atomic_add(table + 1, 1, sem="relaxed")
    gl.store(table + 1, 0, drawn == tiles - 1)
    return gl.num_programs(0) + drawn


@jit
def post(queue, number, work):
    position = _positions()
    words = position
    for i in gl.static_range(len(work)):
        words = gl.where(position == i, work[i], words)
    mbarrier.wait(queue.taken.index(number % _SLOTS), (number // _SLOTS & 1) ^ 1)
    queue.slots.index(number % _SLOTS).store(words)
    barrier()
    mbarrier.arrive(queue.posted.index(number % _SLOTS))


@jit
def close(queue, number):
    post(queue, number, Work(-1, 0, 0, 0, 0))


@jit
def take(queue, number):
    """The program's tile of that number. After the last, the expert is negative."""
    position = _positions()
    mbarrier.wait(queue.posted.index(number % _SLOTS), number // _SLOTS & 1)
    words = queue.slots.index(number % _SLOTS).load(position.type.layout)
    barrier()
    mbarrier.arrive(queue.taken.index(number % _SLOTS))
    return Work(*[gl.sum(gl.where(position == i, words, 0), 0) for i in (0, 1, 2, 3, 4)])


@jit
def _positions():
    """Every thread holds all the words."""
    return gl.arange(0, _WORDS, gl.BlockedLayout([_WORDS], [32], [gl.num_warps()], [0]))
