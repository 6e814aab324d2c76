"""Under which names and in which shapes a model's tensors are published: as in its base, or else as in its family."""

import copy
from collections import defaultdict
from collections.abc import Iterable

from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from moe_layer.hf.weights.origin import Base
from moe_layer.hf.weights.skeleton import skeleton
from moe_layer.hf.weights.stored.configs import CannotHoldError
from moe_layer.hf.weights.stored.conversions import stored_form
from moe_layer.hf.weights.stored.pieces import Piece, distinct_keys, locate


class Layout:
    """The stored tensors of `stock`, a skeleton of a model's own class, which may be only a part of its base's."""

    def __init__(self, stock: PreTrainedModel, base: Base | None) -> None:
        self.base, self.whole = base, stock
        if base is not None and base.is_larger:
            self.whole = skeleton(type(base.whole), _with_language_model(base.config, stock.config))
        renamed, state = str if base is None else base.renamed, stock.state_dict()
        # The model's own key for each of the whole class's. Tied weights all have the first of theirs.
        self.own_key = {renamed(key): first for first, *others in distinct_keys(stock) for key in (first, *others)}
        tensors = {renamed(first): state[first] for first, *_ in distinct_keys(stock)}
        self.usual_form: dict[str, Tensor] = stored_form(self.whole, tensors)
        self.usual = _by_key(locate(self.whole, {key: tuple(t.shape) for key, t in self.usual_form.items()}))
        self._sizes = {key: state[own].numel() for key, own in self.own_key.items()}
        if not all(self._is_filled(key, self.usual[key]) for key in tensors):
            raise CannotHoldError(f"transformers would not read back all of {type(stock).__name__} from its own layout")

    def pieces(self) -> tuple[list[Piece], dict[str, str]]:
        """What an export stores, and the base's key for each stored tensor of a conversion."""
        in_base = _by_key(() if self.base is None else locate(self.whole, self.base.files.shapes, strict=False))
        tied = defaultdict(list)
        for key, own in self.own_key.items():
            tied[own].append(key)
        pieces, names = list[Piece](), dict[str, str]()
        for first, *others in tied.values():
            stored = [piece for key in (first, *others) if self._is_filled(key, in_base[key]) for piece in in_base[key]]
            if stored and all(piece.conversion is None and piece.is_stock for piece in stored):
                pieces += stored
                continue
            pieces += self.usual[first]
            if stored and (theirs := stored[0].conversion) and (ours := self.usual[first][0].conversion):
                names |= ours.matching_keys(theirs)
        return pieces, names

    def _is_filled(self, key: str, pieces: list[Piece]) -> bool:
        return sum(piece.box.volume for piece in pieces) == self._sizes[key]


def _by_key(pieces: Iterable[Piece]) -> dict[str, list[Piece]]:
    found = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: [axis.start for axis in piece.box.ranges]):
        found[piece.key].append(piece)
    return found


def _with_language_model(whole: PreTrainedConfig, text: PreTrainedConfig) -> PreTrainedConfig:
    config = copy.deepcopy(whole)
    (name,) = (name for name in config.sub_configs if getattr(config, name) is config.get_text_config())
    setattr(config, name, text)
    if not getattr(text, "tie_word_embeddings", True):
        config.tie_word_embeddings = False
    return config
