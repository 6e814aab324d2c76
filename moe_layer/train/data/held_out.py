"""Decides what is held out, so that a run never trains on it, however its data changes."""

import hashlib
import math
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from moe_layer.train.data.cache.corpus import Corpus
from moe_layer.train.data.cache.passages import KEYS

# The ways of choosing.
BY_CONTENT = "content"  # the documents whose keys are the lowest
FILE_ENDS = "file ends"  # the end of each token file, where they are too large to be read through
BY_POSITION = "position"  # a sample of the sequences, in runs that began that way. It holds for the same data only

_LARGEST_SUBSTITUTE = 0.25  # of the tokens


@dataclass(frozen=True)
class HoldOut:
    """What a run has kept out of training in one source. Checkpoints store it."""

    way: str
    share: float  # of all possible keys, or of each file
    keys: list[int] = field(default_factory=list)  # of documents that are held out besides
    files: list[int] = field(default_factory=list)  # the keys of the files whose ends are held out

    def narrowed(self, way: str, share: float, files: list[int]) -> "HoldOut":
        """Returns the rule for a later job. What this one let through has been trained on, so no rule can widen."""
        # Files may come or go. If both happen, the same tokens may lie at other places in the new ones.
        is_rewritten = not (set(files) <= set(self.files) or set(files) >= set(self.files))
        if way != self.way or not share or is_rewritten:
            return HoldOut(way, 0)
        return replace(self, share=min(share, self.share), files=list(dict.fromkeys([*self.files, *files])))


@dataclass(frozen=True, eq=False)
class Selection:
    """The passages of a corpus whose keys are below `bound` or among `keys`; or, if `inverted`, all others."""

    bound: int = 0
    keys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    inverted: bool = False

    @classmethod
    def held_out_by(cls, rule: HoldOut) -> "Selection":
        return cls(math.floor(rule.share * KEYS), np.array(sorted(rule.keys), np.int64))

    def rest(self, also_without: np.ndarray) -> "Selection":
        return Selection(self.bound, np.union1d(self.keys, also_without[also_without >= self.bound]), inverted=True)

    def holds(self, keys: np.ndarray) -> np.ndarray:
        is_listed = np.searchsorted(self.keys, keys, "right") > np.searchsorted(self.keys, keys)
        return ((keys < self.bound) | is_listed) != self.inverted

    def identity(self) -> Any:
        return self.bound, hashlib.sha256(self.keys.tobytes()).hexdigest(), self.inverted


EVERYTHING = Selection(inverted=True)


def for_new_source(way: str, share: float, files: list[int], earlier: Collection[HoldOut]) -> HoldOut | None:
    """Returns the rule for a source that joins a run, whose earlier sources may have held the same documents.

    None means that no such source came before, and the rule is free.
    """
    shares = [rule.share for rule in earlier if (rule.way == FILE_ENDS) == (way == FILE_ENDS)]
    return HoldOut(way, min(share, *shares), files=files) if shares else None


def for_unseen_corpus(corpus: Corpus, share: float, seq_len: int) -> HoldOut:
    """In a small corpus chance may put every document below the bound, or none. Then one is chosen in their place."""
    bound = Selection.held_out_by(rule := HoldOut(BY_CONTENT, share)).bound
    if not share or corpus.least_key < bound <= corpus.greatest_key:
        return rule
    tokens: dict[int, int] = {}  # by key, over all its copies
    longest: dict[int, int] = {}
    for block in corpus.passages():
        for length, _, key, _ in block.tolist():
            tokens[key], longest[key] = tokens.get(key, 0) + length, max(length, seq_len + 1)
    small = [key for key in tokens if tokens[key] <= _LARGEST_SUBSTITUTE * corpus.facts.tokens]
    substitute = sorted(small, key=lambda key: (longest[key], key))[:1]  # one that fits in a sequence, if any does
    return HoldOut(BY_CONTENT, share if bound <= corpus.least_key else 0, substitute)
