"""Where each tensor of a checkpoint's files lies in the model's."""

from collections.abc import Iterable
from typing import NamedTuple

from transformers import PreTrainedModel

from moe_layer.core.boxes import Box
from moe_layer.hf.weights.conversions import Conversion, destinations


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
