"""What the kernels of a recurrence share: where a chunk's tokens lie, and which of them are in one document.

A chunk is 64 consecutive tokens of a sequence, wherever its documents begin. Borders are masks within a chunk, so no
grid and no buffer depends on them. Buffers between kernels are indexed by a cell: one chunk of one value head.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
LEVELS = tl.constexpr(6)  # of halving a chunk
LOG2_E = tl.constexpr(1.4426950408889634)
# A cell's factors, with one value for each token.
LOG2_DECAY = tl.constexpr(0)  # summed since the chunk or the document began
FROM_START = tl.constexpr(1)  # the part of the chunk's incoming state that is left at this token
TO_END = tl.constexpr(2)  # the part of this token's write that is left at the chunk's end
STRENGTH = tl.constexpr(3)
ACROSS = tl.constexpr(4)  # the last token's FROM_START, repeated, since Triton prefetches no scalar
FACTORS = tl.constexpr(5)


@triton.jit
def tokens_of(sequence, chunk, length):
    """The chunk's first token, counted through all sequences, and which of its tokens exist."""
    column = tl.cast(chunk, tl.int32) * CHUNK
    return sequence.to(tl.int64) * length + column, tl.arange(0, CHUNK) < length - column


@triton.jit
def load_positions(position_ids, start, exists):
    return tl.load(position_ids + start + tl.arange(0, CHUNK), mask=exists, other=0)


@triton.jit
def scalars_at(pointer, start, head, HEADS: tl.constexpr):
    """[CHUNK] pointers into a [tokens, HEADS] tensor."""
    return pointer + (start * HEADS + head) + tl.arange(0, CHUNK) * HEADS


@triton.jit
def cell_of(sequence, chunk, head, length, HEADS: tl.constexpr):
    return (sequence.to(tl.int64) * tl.cdiv(length, CHUNK) + chunk) * HEADS + head


@triton.jit
def load_head(pointer, start, exists, stride, head, first, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """[CHUNK, BLOCK]: one head's channels from `first` on."""
    channels = first + tl.arange(0, BLOCK)
    mask = exists[:, None] & (channels < WIDTH)[None, :]
    offsets = tl.arange(0, CHUNK)[:, None] * stride + channels[None, :]
    return tl.load(pointer + (start * stride + head * WIDTH) + offsets, mask=mask, other=0.0)


@triton.jit
def store_head(pointer, values, start, exists, head, first, HEADS: tl.constexpr, WIDTH: tl.constexpr):
    channels = first + tl.arange(0, values.shape[1])
    mask = exists[:, None] & (channels < WIDTH)[None, :]
    offsets = tl.arange(0, CHUNK)[:, None] * (HEADS * WIDTH) + channels[None, :]
    tl.store(pointer + (start * HEADS + head) * WIDTH + offsets, values.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def pairs_at(pointer, cell):
    """[CHUNK, CHUNK] pointers: a value for each pair of the cell's tokens."""
    index = tl.arange(0, CHUNK)
    return pointer + cell * (CHUNK * CHUNK) + (index[:, None] * CHUNK + index[None, :])


@triton.jit
def factor_at(factors, cell, WHICH: tl.constexpr):
    return factors + (cell * FACTORS + WHICH) * CHUNK + tl.arange(0, CHUNK)


@triton.jit
def chunk_decay(factors, cell, COPIES: tl.constexpr):
    """The part of the incoming state that is left at the chunk's end."""
    return tl.load(factors + (cell * FACTORS + ACROSS) * CHUNK + tl.arange(0, COPIES) % CHUNK)


@triton.jit
def state_at(
    pointer,
    cell,
    first_v,
    first_k,
    V: tl.constexpr,
    K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_K: tl.constexpr,
):
    """Pointers into a [V, K] state, and their mask."""
    rows, columns = first_v + tl.arange(0, BLOCK_V), first_k + tl.arange(0, BLOCK_K)
    mask = (rows < V)[:, None] & (columns < K)[None, :]
    return pointer + cell * (V * K) + (rows[:, None] * K + columns[None, :]), mask


@triton.jit
def last_of(values):
    return tl.sum(tl.where(tl.arange(0, CHUNK) == CHUNK - 1, values, 0))


@triton.jit
def sees(positions):
    """[i, j]: whether j is i, or an earlier token of its document."""
    distance = tl.arange(0, CHUNK)[:, None] - tl.arange(0, CHUNK)[None, :]
    return (distance >= 0) & (distance <= positions[:, None])


@triton.jit
def is_earlier():
    """[i, j]: whether j < i."""
    return tl.arange(0, CHUNK)[:, None] > tl.arange(0, CHUNK)[None, :]


@triton.jit
def reaches_ends(positions):
    """For each token, whether its document began before the chunk, and whether it lasts to the chunk's end."""
    index = tl.arange(0, CHUNK)
    return positions > index, index + last_of(positions) >= CHUNK - 1


@triton.jit
def straddles(level):
    """[i, j]: whether j is in the first half, and i in the second, of one block of 2 ** (level + 1) tokens."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    return (rows > columns) & ((rows ^ columns) >> level == 1)
