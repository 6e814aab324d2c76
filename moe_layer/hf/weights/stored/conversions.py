"""transformers' private rules for turning a family's published tensors into a state dict, and back."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

_STACKING = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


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

    def matching_keys(self, other: "Conversion") -> dict[str, str]:
        """For each of this one's stored keys, the key under which `other` reads the same tensor."""

        def in_order(patterns: dict[str, str]) -> list[str]:
            return sorted(patterns, key=lambda key: (patterns[key], loading.dot_natural_key(key)))

        if sorted(self.patterns.values()) != sorted(other.patterns.values()):
            return {}
        return dict(zip(in_order(self.patterns), in_order(other.patterns), strict=True))


class Destination(NamedTuple):
    """Where a stored tensor belongs in the state dict."""

    key: str
    expert: int | None = None  # set if the stored tensor is a single expert's
    part: int = 0  # 1 for an up projection that is stored apart from its gate
    parts: int = 1
    conversion: Conversion | None = None
    transposed: bool = False  # the stored tensor has the last two axes the other way round
    is_stock: bool = True  # plain transformers reads it too


def stored_form(model: PreTrainedModel, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """`state` under the keys and in the shapes of the family's published checkpoints."""
    conversions, model._weight_conversions = getattr(model, "_weight_conversions", None), None
    try:
        return loading.revert_weight_conversion(model, state)
    finally:
        model._weight_conversions = conversions


def destinations(model: PreTrainedModel, stored_shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Destination]:
    """Follows transformers' renaming and merging rules without touching a tensor."""
    state, prefix = model.state_dict(), model.base_model_prefix
    rules = get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    found: dict[str, Destination] = {}
    conversions: dict[str, Conversion] = {}
    for stored in sorted(stored_shapes, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(stored, renamings, converters, prefix, state)
        if key not in state and (by_expert := _ONE_EXPERT.fullmatch(stored)):
            stack = f"{by_expert[1]}.{'down' if by_expert[3] == 'down' else 'gate_up'}_proj"
            stack, _ = loading.rename_source_key(stack, renamings, [], prefix, state)
            if stack in state and state[stack].ndim == 3:
                found[stored] = _in_stack(stack, int(by_expert[2]), by_expert[3], model)
                continue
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
        elif _only_transposes(converter, state[key].ndim):
            is_optional = getattr(converter.operations[0], "check_dims", False)
            found[stored] = Destination(key, transposed=not is_optional or stored_shapes[stored] != state[key].shape)
        else:
            if key not in conversions:
                conversions[key] = Conversion(model, converter, key)
            conversions[key].patterns[stored] = pattern
            found[stored] = Destination(key, conversion=conversions[key])
    return found


def _only_transposes(converter: Any, ndim: int) -> bool:
    step, *others = converter.operations
    is_one_to_one = len(converter.source_patterns) == len(converter.target_patterns) == 1 and not others
    is_transpose = is_one_to_one and type(step).__name__ == "Transpose"
    return is_transpose and {step.dim0 % ndim, step.dim1 % ndim} == {ndim - 2, ndim - 1}


def _in_stack(key: str, expert: int, projection: str, model: PreTrainedModel) -> Destination:
    """Quantisers store each expert as three linear layers, also in families that are published stacked, as Llama 4."""
    experts = model.get_submodule(key.rpartition(".")[0])
    if not getattr(experts, "is_concatenated", True):
        raise ValueError(f"{key} is stored expert by expert, which cannot be read into interleaved gates")
    transposed = getattr(experts, "is_transposed", "Llama4" in type(experts).__name__)
    parts = 1 if projection == "down" else 2
    return Destination(key, expert, int(projection == "up"), parts, transposed=transposed, is_stock=False)
