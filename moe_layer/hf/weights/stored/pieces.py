"""Where each tensor of a checkpoint's files lies in the model's."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn
from transformers import PreTrainedModel

from moe_layer.core.boxes import Box
from moe_layer.hf.weights.stored.conversions import Conversion, Destination, destinations


class Piece(NamedTuple):
    """One tensor of a safetensors file, or one of the model's that a `conversion` makes of several."""

    stored_key: str
    key: str  # in the state dict
    box: Box
    one_expert: bool = False  # then the file leaves out the first axis
    conversion: Conversion | None = None  # then `stored_key` is its first input
    transposed: bool = False  # the file has the last two axes the other way round
    is_stock: bool = True  # plain transformers reads it too

    @property
    def stored_keys(self) -> list[str]:
        return [self.stored_key] if self.conversion is None else list(self.conversion.patterns)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.box.mT if self.transposed else self.box).shape[self.one_expert :]

    def index_of(self, box: Box) -> tuple[slice, ...]:
        """Where a part of this piece lies in the stored tensor."""
        return (box.mT.within(self.box.mT) if self.transposed else box.within(self.box))[self.one_expert :]

    def chunks(self) -> Iterator[Box]:
        """Small boxes of the model's tensor that cover this piece, in the order of the stored elements."""
        return (box.mT for box in self.box.mT.chunks()) if self.transposed else self.box.chunks()


def locate(
    model: PreTrainedModel, stored: Mapping[str, tuple[int, ...]], *, converts: bool = True, strict: bool = True
) -> list[Piece]:
    """Where the tensors with these keys and shapes lie in `model`. Those that have no place are left out.

    Args:
        converts: False for files that have the keys and the shapes of the state dict.
        strict: an expert beyond the model's is an error.
    """
    shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
    pieces = []
    for stored_key, place in (destinations(model, stored) if converts else {k: Destination(k) for k in stored}).items():
        if (conversion := place.conversion) is not None and stored_key == next(iter(conversion.patterns)):
            made = [key for key in conversion.keys if key in shapes]
            pieces += [Piece(stored_key, key, Box.whole(shapes[key]), conversion=conversion) for key in made]
        if place.key not in shapes or conversion is not None:
            continue
        box = Box.whole(shapes[place.key])
        if place.expert is not None:
            experts, rows, *rest = (box.mT if place.transposed else box).ranges
            if place.expert not in experts and strict:
                raise ValueError(f"the weights hold {stored_key}, but the config has only {len(experts)} experts")
            height = len(rows) // place.parts
            box = Box((experts[place.expert :][:1], rows[place.part * height : (place.part + 1) * height], *rest))
            box = box.mT if place.transposed else box
        pieces.append(
            Piece(stored_key, place.key, box, place.expert is not None, None, place.transposed, place.is_stock)
        )
    return [piece for piece in pieces if piece.box.volume > 0 or not piece.one_expert]


def distinct_keys(model: nn.Module) -> list[list[str]]:
    """The state dict's keys, those of tied weights together."""
    keys: dict[int, list[str]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        keys.setdefault(id(tensor), []).append(key)
    return list(keys.values())


def tied_keys(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has several. Unlike a state dict, they need no other rank under any engine."""
    names: dict[nn.Parameter, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(parameter, []).append(name)
    return [keys for keys in names.values() if len(keys) > 1]
