"""Tokenises a very long text in parts, since a tokenizer takes about 100 bytes for each character that it is given."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

PART = 1 << 19  # characters
_CONTEXT = 64
_BETWEEN_TOKENS = re.compile(r"(?<=\w)(?= \w)|(?<=\S\n)(?=\w)")  # before a word's space, or at the start of a line


def encode_in_parts(backend: Any, text: str) -> np.ndarray:
    """Returns the ids that the whole text would get, unless the text goes on for a whole part without a word's end."""
    probe = backend.encode("a")
    own = [place for place, sequence in enumerate(probe.sequence_ids) if sequence is not None]
    parts = [np.array(ids, np.int32) for ids in _parts(backend, text)]
    before, after = np.array(probe.ids[: own[0]], np.int32), np.array(probe.ids[own[-1] + 1 :], np.int32)
    return np.concatenate([before, *parts, after])


def _parts(backend: Any, text: str) -> Iterator[list[int]]:
    """Each part is tokenised after a little of the one before, as some tokenizers treat a text's start differently."""

    def encode(start: int, stop: int) -> list[int]:
        return backend.encode_batch_fast([text[start:stop]], add_special_tokens=False)[0].ids

    start = 0
    while start < len(text):
        found = _BETWEEN_TOKENS.search(text, start + PART, start + 2 * PART)
        stop, earlier = found.start() if found else start + 2 * PART, max(start - _CONTEXT, 0)
        context, ids = encode(earlier, start), encode(earlier, stop)
        yield ids[len(context) :] if ids[: len(context)] == context else encode(start, stop)
        start = stop
