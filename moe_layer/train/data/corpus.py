"""Tokenises a source once, into the cache.

tokens.bin    int32: every document's tokens, end to end, as `encoder` stores them
lengths.bin   int64: each document's length
*.crc         uint32: the CRC-32 of each 16 KiB of the file of that name
"""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from moe_layer.train.console import note, progress_bar
from moe_layer.train.data.checked import damaged
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.documents import EMPTY, Document
from moe_layer.train.data.encoder import TOKEN, Encoder
from moe_layer.train.data.omissions import Omissions
from moe_layer.train.data.sources import Source
from moe_layer.train.data.store import FORMAT_VERSION, Facts, build_once, facts_if_whole
from moe_layer.train.data.tokenizer import as_in_format_1

INDEX = np.dtype("<i8")
_BATCH_CHARACTERS = 1 << 20  # enough for the tokenizer's threads; it takes about 100 bytes for each
_BATCH_DOCUMENTS = 4096


@dataclass(frozen=True)
class Corpus:
    folder: Path
    documents: int
    conversations: int  # and other documents that stay whole
    tokens: int
    largest_id: int
    digest: str  # of the two files
    left_out: Omissions

    def read(self) -> Iterator[np.ndarray]:
        """Each document's tokens. Not through the map, whose pages would count as this process's memory."""
        with open(self.folder / "tokens.bin", "rb") as tokens, open(self.folder / "lengths.bin", "rb") as lengths:
            while block := lengths.read(INDEX.itemsize << 12):
                for length in np.frombuffer(block, INDEX).tolist():
                    yield np.frombuffer(tokens.read(length * TOKEN.itemsize), TOKEN)


def tokenise(source: Source, encoder: Encoder, config: DataConfig, *, announce_wait: bool) -> Corpus:
    identity = source.identity()
    if (released := _of_format_1(source, identity, encoder, config)) is not None:
        return released
    folder = _folder(config, FORMAT_VERSION, [identity, encoder.identity])

    def build(partial: Path) -> Facts:
        facts = _write(source, encoder, partial)
        if source.identity() != identity:
            raise DataError(f"{source.name}: changed while it was being read; start again once it is complete")
        return facts

    def on_wait() -> None:
        if announce_wait:
            note(f"Waiting for another process to tokenise {source.name}")

    facts = build_once(folder, build, on_wait)["corpus"]
    return Corpus(folder, **facts | {"left_out": Omissions(facts["left_out"])})


def _folder(config: DataConfig, version: int, identity: Any) -> Path:
    return (
        cache_root(config)
        / f"v{version}-{hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:24]}"
    )


def _of_format_1(source: Source, identity: Any, encoder: Encoder, config: DataConfig) -> Corpus | None:
    """Only of plain text: rows are now read with more care. Having no checksums, it is checked against its digest."""
    definition, template, special_tokens = encoder.identity
    folder = _folder(config, 1, [identity, [definition, as_in_format_1(template), special_tokens]])
    if not source.is_plain_text or (found := facts_if_whole(folder)) is None:
        return None
    facts, digest = found["corpus"], hashlib.sha256()
    empty, first = facts.pop("empty_rows"), facts.pop("first_empty_row")
    corpus = Corpus(folder, **facts, left_out=Omissions({EMPTY: (empty, first)} if empty else {}))
    try:
        for document in corpus.read():
            digest.update(_digested(document))
    except (ValueError, OverflowError, MemoryError):  # from a damaged length
        digest.update(b"damaged")
    if digest.hexdigest() != corpus.digest:
        raise damaged(folder / "tokens.bin")
    return corpus


def _digested(document: np.ndarray) -> bytes:
    return len(document).to_bytes(8, "little") + document.tobytes()


def cache_root(config: DataConfig) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "moe_layer", "data")
    return Path(config.cache_dir or default).expanduser()


def _write(source: Source, encoder: Encoder, folder: Path) -> Facts:
    counts = dict.fromkeys(("documents", "conversations", "tokens", "largest_id"), 0)
    left_out = encoder.dropped = Omissions()
    digest = hashlib.sha256()
    with (
        open(folder / "tokens.bin", "wb") as token_file,
        open(folder / "lengths.bin", "wb") as length_file,
        progress_bar(f"Tokenising {source.name}", source.size) as show,
    ):
        for rows, done in _batches(source):
            documents = [row for row in rows if row.content]
            for row in rows:
                if not row.content:
                    left_out.add(row.left_out, row.where)
            if not documents:
                continue
            encoded = encoder.encode(documents)
            for document in encoded:
                digest.update(_digested(document))
            tokens = np.concatenate(encoded, dtype=TOKEN)
            token_file.write(tokens.tobytes())
            length_file.write(np.array([len(document) for document in encoded], INDEX).tobytes())
            counts["documents"] += len(documents)
            counts["conversations"] += sum(document.stays_whole for document in documents)
            counts["tokens"] += len(tokens)
            counts["largest_id"] = int(np.maximum(tokens, ~tokens).max(initial=counts["largest_id"]))
            show(done, f"{counts['tokens']:,} tokens")
    if not counts["tokens"]:
        raise DataError(f"{source.name}: holds no text")
    return {
        "source": source.name,
        "corpus": {**counts, "digest": digest.hexdigest(), "left_out": left_out},
    }


def _batches(source: Source) -> Iterator[tuple[list[Document], int]]:
    batch: list[Document] = []
    size = 0
    for document, done in source.read():
        batch.append(document)
        size += document.size
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_DOCUMENTS:
            yield batch, done
            batch, size = [], 0
    if batch:
        yield batch, source.size
