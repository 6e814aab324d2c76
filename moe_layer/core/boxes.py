"""Rectangular parts of tensors: what a file stores, what a rank holds, and where the two overlap."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

CHUNK_ELEMENTS = 2**22  # moved at a time

Holder = TypeVar("Holder")


@dataclass(frozen=True)
class Box:
    """A range along each axis of a whole, unsharded tensor."""

    ranges: tuple[range, ...]

    @classmethod
    def at(cls, offsets: Iterable[int], shape: Iterable[int]) -> "Box":
        return cls(tuple(range(offset, offset + size) for offset, size in zip(offsets, shape, strict=True)))

    @classmethod
    def whole(cls, shape: Iterable[int]) -> "Box":
        return cls(tuple(range(size) for size in shape))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        """Indexes this box in the whole tensor."""
        return tuple(slice(axis.start, axis.stop) for axis in self.ranges)

    @property
    def mT(self) -> "Box":
        """The same box in a tensor whose last two axes are exchanged."""
        *stack, rows, columns = self.ranges
        return Box((*stack, columns, rows))

    def __and__(self, other: "Box") -> "Box":
        pairs = zip(self.ranges, other.ranges, strict=True)
        return Box(tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Indexes this box in a tensor that holds `outer`."""
        pairs = zip(self.ranges, outer.ranges, strict=True)
        return tuple(slice(inner.start - around.start, inner.stop - around.start) for inner, around in pairs)

    def chunks(self) -> Iterator["Box"]:
        """Boxes of at most `CHUNK_ELEMENTS` that cover this one, in the order of its elements."""
        if self.volume <= CHUNK_ELEMENTS:
            if self.volume > 0:
                yield self
            return
        axis = next(axis for axis, size in enumerate(self.shape) if size > 1)
        along = self.ranges[axis]
        step = max(CHUNK_ELEMENTS // (self.volume // len(along)), 1)
        for start in range(0, len(along), step):
            yield from Box((*self.ranges[:axis], along[start : start + step], *self.ranges[axis + 1 :])).chunks()


# Given a state-dict key and a box, returns those values.
Fetch = Callable[[str, Box], Tensor]


def fill_box(
    values: Tensor, box: Box, parts: Iterable[tuple[Box, Holder]], read: Callable[[Holder, Box], Tensor | None]
) -> list[Box]:
    """Copies into `values`, which holds `box`, whatever the stored `parts` have of it, and returns those overlaps.

    A part is its place in the whole tensor and what holds it, such as a file or a rank. `read(holder, overlap)` gives
    the values of an overlap, or None where they are meant for another rank.
    """
    overlaps = []
    for stored, holder in parts:
        if (overlap := stored & box).volume > 0:
            overlaps.append(overlap)
            if (part := read(holder, overlap)) is not None:
                values[overlap.within(box)] = part
    return overlaps
