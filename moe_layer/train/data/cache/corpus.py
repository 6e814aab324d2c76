"""All of a source's tokens, as one run of documents across its shards."""

import functools
import hashlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_layer.train.data.cache import passages, store
from moe_layer.train.data.cache.checked import CheckedArray, read_rows
from moe_layer.train.data.cache.tokenising import TOKENS_FILE, Entry, ShardFacts
from moe_layer.train.data.config import DataConfig
from moe_layer.train.data.encoding.encoder import TOKEN
from moe_layer.train.data.reading.token_files import TokenFile
from moe_layer.train.data.sequences import Stretch, TokenStream

Choice = Callable[[np.ndarray], np.ndarray]  # says of each key whether its passage is wanted
_MOST_OPEN_SHARDS = 128  # each holds two of the process's file descriptors


class Span(NamedTuple):
    """A document, or a part of one."""

    start: int  # among all the corpus's tokens
    length: int
    targets: int  # labels that count. The label of a token is the next one

    @property
    def has_prompt(self) -> bool:
        return self.targets < self.length - 1


class Corpus:
    """`token_files` hold the entries' tokens, if the cache does not."""

    def __init__(
        self, name: str, entries: list[Entry], config: DataConfig, token_files: Sequence[TokenFile] = ()
    ) -> None:
        self.name, self._entries, self.facts = name, entries, ShardFacts()
        for entry in entries:
            self.facts.include(entry.facts)
        opened = functools.lru_cache(_MOST_OPEN_SHARDS)(lambda folder: CheckedArray(folder / TOKENS_FILE, TOKEN))

        def read(folder: Path, start: int, count: int) -> np.ndarray:
            return opened(folder).rows(start, count)[:, 0]

        readers = [file.read for file in token_files] or [functools.partial(read, entry.folder) for entry in entries]
        self.tokens = TokenStream(
            [Stretch(r, 0, entry.facts.tokens) for r, entry in zip(readers, entries, strict=True)]
        )
        # Named for its content, so that the indexes inside it serve the same tokens in other files too.
        self.folder = store.entry_for([[entry.facts.digest for entry in entries], self.facts.conversations], config)
        survey = store.build_once(self.folder, lambda _: self._survey())
        self.digest: str = survey["digest"]  # of the tokens, however files divide them
        self.documents: int = survey["documents"]
        self.longest_conversation: int = survey["longest_conversation"]
        self.least_key: int = survey["least_key"]
        self.greatest_key: int = survey["greatest_key"]

    def passages(self) -> Iterator[np.ndarray]:
        """Yields the whole table in blocks. `cache.passages` describes its columns."""
        for entry in self._entries:
            yield from read_rows(entry.folder / passages.FILE_NAME, passages.INDEX, passages.WIDTH)

    def keys(self, chosen: Choice) -> np.ndarray:
        """Returns the distinct keys, in order, that are `chosen`."""
        return np.unique(np.concatenate([keys[chosen(keys)] for keys in (block[:, 2] for block in self.passages())]))

    def spans(self, chosen: Choice) -> Iterator[Span]:
        """Yields the documents, less the passages whose keys are not `chosen`."""
        end, joined = 0, 0  # `joined` tokens of the present document come just before this passage
        for block in self.passages():
            for (length, targets), is_chosen in zip(block[:, :2].tolist(), chosen(block[:, 2]).tolist(), strict=True):
                start, end = end, end + length
                if is_chosen and targets == length:
                    joined += length
                    continue
                if is_chosen:
                    yield Span(start - joined, joined + length, joined + targets)
                elif joined:
                    yield Span(start - joined, joined, joined)
                joined = 0

    def _survey(self) -> store.Facts:
        digest, documents, longest, least, greatest = hashlib.sha256(), 0, 0, passages.KEYS, 0
        for block in self.passages():
            lengths, targets, keys, _ = block.T
            digest.update(block.data)
            documents += int(np.count_nonzero(targets < lengths))
            longest = int(lengths[targets < lengths - 1].max(initial=longest))
            least, greatest = min(least, int(keys.min())), max(greatest, int(keys.max()))
        facts = {"documents": documents, "longest_conversation": longest, "least_key": least, "greatest_key": greatest}
        return {"digest": digest.hexdigest(), **facts}
