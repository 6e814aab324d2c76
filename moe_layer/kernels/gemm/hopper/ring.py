"""The ring of shared-memory stages between the producer and the consumers.

Both sides count steps from the start of the kernel. Step s uses stage s % stages for the (s // stages)th time, and
the parity of that is the barriers' phase.
"""

from typing import Any, NamedTuple

from moe_layer.kernels.gemm.hopper.gluon import gl, jit, mbarrier, reinterpret

SIDE = gl.constexpr(64)  # a warp group's rows per instruction, a step's depth, and a subtile's columns
COPY_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
PLAIN_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_FP8_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 8, rank=2))


class Ring(NamedTuple):
    a: Any  # a block of SIDE × SIDE for each stage and each SIDE rows of the tile
    b: Any
    full: Any
    empty: Any
    scales: Any  # in FP8, one for each stage and each row of the tile


@jit
def new_blocks(descriptor, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)


@jit
def new_barriers(number: gl.constexpr, arrivals: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [number, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(number):
        mbarrier.init(barriers.index(i), count=arrivals)
    return barriers


@jit
def retire(barriers):
    """Until this, the compiler must not reuse their memory. It would if they went unused, and the hardware, which
    caches a barrier, would then write it over the new data whenever the kernel is pre-empted."""
    NUMBER: gl.constexpr = barriers.shape[0]
    for i in gl.static_range(NUMBER):
        mbarrier.invalidate(barriers.index(i))


@jit
def _stage_of(ring, step):
    """The stage that a step uses, and the parity of its barriers' phase. Unsigned, which divides faster."""
    STAGES: gl.constexpr = ring.full.shape[0]
    step = gl.cast(step, gl.uint32)
    return (step % STAGES).to(gl.int32), (step // STAGES & 1).to(gl.int32)


@jit
def wait_until_full(ring, step):
    """Returns the step's stage, as its twin does."""
    stage, phase = _stage_of(ring, step)
    mbarrier.wait(ring.full.index(stage), phase)
    return stage


@jit
def wait_until_empty(ring, step):
    stage, phase = _stage_of(ring, step)
    mbarrier.wait(ring.empty.index(stage), phase ^ 1)
    return stage


@jit
def release(ring, step):
    mbarrier.arrive(ring.empty.index(_stage_of(ring, step)[0]))


@jit
def a_block(ring, stage, part, PLAN: gl.constexpr):
    return ring.a.index(stage * (PLAN.block_m // SIDE) + part)


@jit
def a_stage(ring, stage, PLAN: gl.constexpr):
    """All of a stage's blocks as one matrix: they lie side by side in a weight gradient, else one below the other."""
    ROWS: gl.constexpr = SIDE if PLAN.kind == "weight_grad" else PLAN.block_m
    SHAPE: gl.constexpr = [PLAN.stages, ROWS, PLAN.block_m * SIDE // ROWS]
    return reinterpret(ring.a, ring.a.dtype, SHAPE, COPY_LAYOUT).index(stage)


@jit
def by_rows(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Row and column numbers, laid out so that eight threads move 16 bytes each of one row."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))


@jit
def as_matrix(buffer, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """TMA wants a buffer with as many axes as its descriptor."""
    return buffer if len(buffer.shape) == 2 else buffer.reshape([ROWS, COLUMNS])


@jit
def as_fp8(buffer, SHAPE: gl.constexpr):
    """A row of SIDE 16-bit pairs is a row of 2 · SIDE values: both fill the 128 bytes that are swizzled together."""
    return reinterpret(buffer, gl.float8e4nv, SHAPE, _FP8_LAYOUT)
