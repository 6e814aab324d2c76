"""transformers' private rules for turning a family's published tensors into a state dict, and back."""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


@dataclass(eq=False)
class Conversion:
    """Stored tensors that transformers must see whole to make some of the model's, as when it fuses or permutes."""

    model: PreTrainedModel
    converter: Any
    first_key: str
    patterns: dict[str, str] = field(default_factory=dict)  # by stored key

    @property
    def keys(self) -> list[str]:
        first, *others = self.converter.target_patterns
        return [self.first_key, *(self.first_key.replace(first, other) for other in others)]

    def to_model(self, stored: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for key in sorted(self.patterns, key=loading.dot_natural_key):
            converter.add_tensor(self.first_key, key, self.patterns[key], stored(key))
        made = converter.convert(self.first_key, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}

    def to_stored(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return stored_form(self.model, state)


class Destination(NamedTuple):
    """Where a stored tensor belongs in the state dict."""

    key: str
    expert: int | None = None  # set if the stored tensor is a single expert's
    part: int = 0  # 1 for an up projection that is stored apart from its gate
    parts: int = 1
    conversion: Conversion | None = None


def stored_form(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` under the keys and in the shapes of the family's published checkpoints."""
    conversions, model._weight_conversions = getattr(model, "_weight_conversions", None), None
    try:
        return loading.revert_weight_conversion(model, state)
    finally:
        model._weight_conversions = conversions


def destinations(model: PreTrainedModel, stored_keys: Iterable[str]) -> dict[str, Destination]:
    """Follows transformers' renaming and merging rules without touching a tensor."""
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    found: dict[str, Destination] = {}
    conversions: dict[str, Conversion] = {}
    for stored in sorted(stored_keys, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(stored, renamings, converters, prefix, state)
        if key not in state or (stored in state and key != stored):
            found[stored] = Destination(stored)
            continue
        if pattern is None:
            found[stored] = Destination(key)
            continue
        converter, expert = converter_of[pattern], re.search(r"experts\.(\d+)\.", stored)
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in converter.operations]
        if expert is not None and steps in _STACKING:
            parts = converter.source_patterns
            found[stored] = Destination(key, int(expert[1]), parts.index(pattern), len(parts))
        else:
            if key not in conversions:
                conversions[key] = Conversion(model, converter, key)
            conversions[key].patterns[stored] = pattern
            found[stored] = Destination(key, conversion=conversions[key])
    return found
