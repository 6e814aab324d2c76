"""The table that describes a shard's tokens. A passage is a document, or a part of a long plain text file.

passages.bin   int64 [passages, 4]: the length, the labels that count, the key, and a hash of the tokens

A passage has a label for each token if its document goes on, and fewer if it is the last. Its key is a hash of its
content, and decides whether it is held out.
"""

import hashlib
import json
from collections.abc import Iterator

import numpy as np

from moe_layer.train.data.order import scrambled
from moe_layer.train.data.reading.documents import Document
from moe_layer.train.data.reading.token_files import TokenFile

FILE_NAME, INDEX, WIDTH = "passages.bin", np.dtype("<i8"), 4
KEYS = 1 << 63  # every key is below this
Passage = tuple[int, int, int, int]

_LONGEST_UNDIVIDED = 8192  # tokens
_USUAL_LENGTH, _LEAST_LENGTH, _WINDOW = 1024, 256, 32
_BLOCK = 1 << 20


def of_document(document: Document, tokens: np.ndarray) -> Iterator[Passage]:
    cuts = _cuts(tokens) if document.divisible and len(tokens) > _LONGEST_UNDIVIDED else []
    for start, stop in zip([0, *cuts], [*cuts, len(tokens)], strict=True):
        key = checksum = _number(_new_hash(tokens[start:stop].data))
        if isinstance(document.content, list):  # another template or system prompt makes no new conversation of it
            said = [(turn["content"], turn.get("tool_calls")) for turn in document.content if turn["role"] != "system"]
            key = _number(_new_hash(json.dumps(said, default=str).encode()))
        yield stop - start, int(np.count_nonzero(tokens[start + 1 : stop + 1] >= 0)), key, checksum


def of_token_file(file: TokenFile) -> Iterator[tuple[list[Passage], int]]:
    """Yields the documents that end in each block of the file, and the block's largest id."""
    content, length = _new_hash(), 0
    for start in range(0, file.count, _BLOCK):
        block, ended = file.read(start, _BLOCK), []
        for part in np.split(block, np.flatnonzero(block < 0)):
            if length and len(part) and part[0] < 0:
                ended.append((length, length - 1, _number(content), _number(content)))
                content, length = _new_hash(), 0
            content.update(part.data)
            length += len(part)
        if start + _BLOCK >= file.count:
            ended.append((length, length - 1, _number(content), _number(content)))
        yield ended, int(np.maximum(block, ~block).max())


def _cuts(tokens: np.ndarray) -> list[int]:
    """The last few tokens alone say whether a passage ends, so that an edit moves no border further on."""
    sums = np.cumsum(scrambled(tokens.astype(np.uint64)))
    candidates = np.flatnonzero(scrambled(sums[_WINDOW:] - sums[:-_WINDOW]) % _USUAL_LENGTH == 0) + _WINDOW
    is_apart = np.diff(candidates, prepend=0) >= _LEAST_LENGTH
    return candidates[is_apart & (candidates < len(tokens) - _LEAST_LENGTH)].tolist()


def _new_hash(content: bytes | memoryview = b"") -> hashlib.blake2b:
    return hashlib.blake2b(content, digest_size=8)


def _number(content: hashlib.blake2b) -> int:
    return int.from_bytes(content.digest(), "little") % KEYS
