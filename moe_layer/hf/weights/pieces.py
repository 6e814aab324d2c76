"""Parts of a model's tensors: what a file stores, what a rank holds, and where the two overlap."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from transformers import PreTrainedModel

from moe_layer.hf.weights.conversions import Conversion, destinations

CHUNK_ELEMENTS = 2**22  # moved at a time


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

    def __and__(self, other: "Box") -> "Box":
        pairs = zip(self.ranges, other.ranges, strict=True)
        return Box(tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """Indexes this box in a tensor that holds `outer`."""
        pairs = zip(self.ranges, outer.ranges, strict=True)
        return tuple(slice(inner.start - around.start, inner.stop - around.start) for inner, around in pairs)

    def chunks(self) -> Iterator["Box"]:
        """Bounded boxes that cover this one, in the order of its elements."""
        if self.volume <= CHUNK_ELEMENTS:
            if self.volume > 0:
                yield self
            return
        axis = next(axis for axis, size in enumerate(self.shape) if size > 1)
        along = self.ranges[axis]
        step = max(CHUNK_ELEMENTS // (self.volume // len(along)), 1)
        for start in range(0, len(along), step):
            yield from Box((*self.ranges[:axis], along[start : start + step], *self.ranges[axis + 1 :])).chunks()


# Given a state-dict key and a box, returns those values on the CPU.
Fetch = Callable[[str, Box], Tensor]


class Piece(NamedTuple):
    """One tensor of a safetensors file, or one of the model's that a `conversion` makes of several."""

    stored_key: str
    key: str  # in the state dict
    box: Box
    one_expert: bool  # then the file leaves out the first axis
    conversion: Conversion | None = None  # then `stored_key` is its first input

    @property
    def stored_keys(self) -> list[str]:
        return [self.stored_key] if self.conversion is None else list(self.conversion.patterns)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.box.shape[self.one_expert :]

    def index_of(self, box: Box) -> tuple[slice, ...]:
        """Where a part of this piece lies in the stored tensor."""
        return box.within(self.box)[self.one_expert :]


def locate(model: PreTrainedModel, stored_keys: Iterable[str]) -> list[Piece]:
    """Where each stored tensor lies in `model`, an unsharded one. Those that have no place are left out."""
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    pieces = []
    for stored_key, (key, expert, part, parts, conversion) in destinations(model, stored_keys).items():
        if conversion is not None and stored_key == next(iter(conversion.patterns)):
            made = [each for each in conversion.keys if each in shapes]
            pieces += [Piece(stored_key, each, Box.whole(shapes[each]), False, conversion) for each in made]
        if key not in shapes or conversion is not None:
            continue
        box = Box.whole(shapes[key])
        if expert is not None:
            experts, rows, *rest = box.ranges
            if expert not in experts:
                raise ValueError(f"the weights hold {stored_key}, but the config has only {len(experts)} experts")
            height = len(rows) // parts
            box = Box((range(expert, expert + 1), rows[part * height : (part + 1) * height], *rest))
        pieces.append(Piece(stored_key, key, box, expert is not None))
    return pieces


def distinct_keys(model: PreTrainedModel) -> list[list[str]]:
    """The state dict's keys, those of tied weights together."""
    keys: dict[int, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        keys.setdefault(id(tensor), []).append(key)
    return list(keys.values())
