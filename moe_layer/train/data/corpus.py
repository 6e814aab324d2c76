"""Tokenises a source once, into the cache.

tokens.bin    int32: every document's tokens, end to end, as `encoder` stores them
lengths.bin   int64: each document's length
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from moe_layer.train.console import note, progress_bar
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.documents import Document
from moe_layer.train.data.encoder import TOKEN, Encoder
from moe_layer.train.data.sources import Source
from moe_layer.train.data.store import FORMAT_VERSION, Facts, build_once

INDEX = np.dtype("<i8")
_BATCH_CHARACTERS = 1 << 20  # enough for the tokenizer's threads; it takes about 100 bytes for each
_BATCH_DOCUMENTS = 4096


@dataclass(frozen=True)
class Corpus:
    folder: Path
    documents: int
    conversations: int
    tokens: int
    largest_id: int
    digest: str  # of the two files
    empty_rows: int
    first_empty_row: str | None

    def memory_map(self) -> np.ndarray:
        return np.memmap(self.folder / "tokens.bin", TOKEN, "r")

    def read(self) -> Iterator[np.ndarray]:
        """Each document's tokens. Not through the map, whose pages would count as this process's memory."""
        with open(self.folder / "tokens.bin", "rb") as tokens, open(self.folder / "lengths.bin", "rb") as lengths:
            while block := lengths.read(INDEX.itemsize << 12):
                for length in np.frombuffer(block, INDEX).tolist():
                    yield np.frombuffer(tokens.read(length * TOKEN.itemsize), TOKEN)


def tokenise(source: Source, encoder: Encoder, config: DataConfig, *, announce_wait: bool) -> Corpus:
    identity = source.identity()
    key = hashlib.sha256(json.dumps([identity, encoder.identity], sort_keys=True).encode()).hexdigest()
    folder = cache_root(config) / f"v{FORMAT_VERSION}-{key[:24]}"

    def build(partial: Path) -> Facts:
        facts = _write(source, encoder, partial)
        if source.identity() != identity:
            raise DataError(f"{source.name}: changed while it was being read; start again once it is complete")
        return facts

    def on_wait() -> None:
        if announce_wait:
            note(f"Waiting for another process to tokenise {source.name}")

    return Corpus(folder, **build_once(folder, build, on_wait)["corpus"])


def cache_root(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe_layer", "data")
    return Path(config.cache_dir or default).expanduser()


def _write(source: Source, encoder: Encoder, folder: Path) -> Facts:
    counts = dict.fromkeys(("documents", "conversations", "tokens", "largest_id", "empty_rows"), 0)
    first_empty_row = None
    digest = hashlib.sha256()
    with (
        open(folder / "tokens.bin", "wb") as token_file,
        open(folder / "lengths.bin", "wb") as length_file,
        progress_bar(f"Tokenising {source.name}", source.size) as show,
    ):
        for rows, done in _batches(source):
            documents = [row for row in rows if row.content]
            counts["empty_rows"] += len(rows) - len(documents)
            first_empty_row = first_empty_row or next((row.where for row in rows if not row.content), None)
            if not documents:
                continue
            encoded = encoder.encode(documents)
            for document in encoded:
                digest.update(len(document).to_bytes(8, "little") + document.tobytes())
            tokens = np.concatenate(encoded, dtype=TOKEN)
            token_file.write(tokens.tobytes())
            length_file.write(np.array([len(document) for document in encoded], INDEX).tobytes())
            counts["documents"] += len(documents)
            counts["conversations"] += sum(isinstance(document.content, list) for document in documents)
            counts["tokens"] += len(tokens)
            counts["largest_id"] = int(np.maximum(tokens, ~tokens).max(initial=counts["largest_id"]))
            show(done, f"{counts['tokens']:,} tokens")
    if not counts["tokens"]:
        raise DataError(f"{source.name}: holds no text")
    return {
        "source": source.name,
        "corpus": {**counts, "digest": digest.hexdigest(), "first_empty_row": first_empty_row},
    }


def _batches(source: Source) -> Iterator[tuple[list[Document], int]]:
    batch: list[Document] = []
    size = 0
    for document, done in source.read():
        batch.append(document)
        content = document.content
        size += len(content) if isinstance(content, str) else sum(len(message["content"]) for message in content)
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_DOCUMENTS:
            yield batch, done
            batch, size = [], 0
    if batch:
        yield batch, source.size
