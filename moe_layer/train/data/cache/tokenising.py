"""Writes each shard's entry in the cache, with all of a node's cores, and beside other nodes that do the same.

tokens.bin     int32: every document's tokens, end to end, as `encoder` stores them. A token file needs no such copy
passages.bin   see `passages`
*.crc          uint32: the CRC-32 of each 16 KiB of the file of that name
"""

import functools
import hashlib
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from moe_layer.train.console import note, progress_bar
from moe_layer.train.data.cache import passages, store
from moe_layer.train.data.cache.workers import Workers, forked_workers, usable_cores
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.encoding.encoder import TOKEN, Encoder
from moe_layer.train.data.notes import Notes
from moe_layer.train.data.reading.datasets import Shard
from moe_layer.train.data.reading.documents import Document, Tokens
from moe_layer.train.data.reading.token_files import TokenFile

TOKENS_FILE = "tokens.bin"
_BATCH_CHARACTERS = 1 << 18  # for one call of the tokenizer, which takes about 100 bytes for each
_BATCH_DOCUMENTS = 1024


@dataclass
class ShardFacts:
    tokens: int = 0
    conversations: int = 0  # and other documents that stay whole
    largest_id: int = 0
    first_ids: str | None = None  # where the first row is that holds token ids and not text
    notes: Notes = field(default_factory=Notes)
    digest: str = ""  # of the passages, and so of the tokens

    def include(self, later: "ShardFacts") -> None:
        self.tokens, self.conversations = self.tokens + later.tokens, self.conversations + later.conversations
        self.largest_id, self.first_ids = max(self.largest_id, later.largest_id), self.first_ids or later.first_ids
        self.notes.include(later.notes)


class Entry(NamedTuple):
    folder: Path
    facts: ShardFacts


class _Encoded(NamedTuple):
    tokens: bytes
    passages: list[passages.Passage]
    facts: ShardFacts
    done: int = 0  # of the shard's size


class _Task(NamedTuple):
    shard: Shard | TokenFile
    identity: Any
    folder: Path


class _Work(NamedTuple):
    encoder: Encoder
    tasks: list[_Task]


def tokenise(
    name: str, shards: Sequence[Shard | TokenFile], encoder: Encoder, config: DataConfig, *, announce_wait: bool
) -> list[Entry]:
    """Returns each shard's entry. Of a node's processes, one builds those that are missing while the others wait."""
    identities = [shard.identity() for shard in shards]
    folders = [store.entry_for([identity, encoder.identity], config) for identity in identities]
    work = _Work(encoder, list(map(_Task, shards, identities, folders)))
    if _missing(work):
        this_node = store.entry_for([identities, encoder.identity, socket.gethostname()], config)
        with store.locked(this_node, wait=False) as is_free:
            if announce_wait and not is_free:
                note(f"Waiting for another process to tokenise {name}")
        with store.locked(this_node):
            if missing := _missing(work):
                _build_all(name, work, missing)
    stored = (store.build_once(task.folder, functools.partial(_write, task, Workers(work))) for task in work.tasks)
    facts = [ShardFacts(**each["shard"] | {"notes": Notes(**each["shard"]["notes"])}) for each in stored]
    return list(map(Entry, folders, facts))


def _missing(work: _Work) -> list[int]:
    return [index for index, task in enumerate(work.tasks) if store.facts_if_whole(task.folder) is None]


def _build_all(name: str, work: _Work, missing: list[int]) -> None:
    """Each process builds whole shards. A shard so large that it would finish last has its batches dealt out."""
    sizes = {index: work.tasks[index].shard.size for index in missing}
    total = sum(sizes.values())
    count = min(usable_cores(), -(-total // _BATCH_CHARACTERS))
    largest_whole = max(total // max(2 * count, 1), _BATCH_CHARACTERS * min(len(missing), count))
    whole = [i for i in missing if sizes[i] <= largest_whole or isinstance(work.tasks[i].shard, TokenFile)]
    done: dict[int, int] = {}
    # This process takes one of the cores itself, unless it has a large shard to read for the workers.
    forks = count if len(whole) < len(missing) and count > 1 else count - 1

    with forked_workers(work, forks) as workers, progress_bar(f"Tokenising {name}", total) as show:

        def advance(index: int, amount: int) -> None:
            done[index] = amount
            show(sum(done.values()), f"{len(done):,} of {len(missing):,} parts")

        def dealt_out(index: int) -> store.Build:
            return functools.partial(_write, work.tasks[index], workers, on_progress=functools.partial(advance, index))

        for index in sorted(set(missing) - set(whole)):
            store.build_unless_taken(work.tasks[index].folder, dealt_out(index))
        by_workers = workers.start(_build_whole, whole)  # each passes over those that another has taken
        with suppress(DataError):  # the workers raise it too, once they have finished the shards before it
            for index in whole if 0 < forks < count else ():
                advance(_build_whole(work, index), sizes[index])
        for index in by_workers:
            advance(index, sizes[index])
        for index in missing:  # waits for those that other nodes took, and takes over from one that has died
            store.build_once(work.tasks[index].folder, dealt_out(index))


def _build_whole(work: _Work, index: int) -> int:
    task = work.tasks[index]
    store.build_unless_taken(task.folder, functools.partial(_write, task, Workers(work)))
    return index


def _write(
    task: _Task, workers: Workers, folder: Path, on_progress: Callable[[int], None] | None = None
) -> store.Facts:
    shard, facts, digest = task.shard, ShardFacts(), hashlib.sha256()
    batches = _scanned(shard) if isinstance(shard, TokenFile) else workers.map(_encode, _batches(shard))
    with open(folder / TOKENS_FILE, "wb") as token_file, open(folder / passages.FILE_NAME, "wb") as passage_file:
        for batch in batches:
            token_file.write(batch.tokens)
            passage_file.write(table := np.array(batch.passages, passages.INDEX).tobytes())
            digest.update(table)
            facts.include(batch.facts)
            if on_progress is not None:
                on_progress(batch.done)
    if shard.identity() != task.identity:
        raise DataError(f"{shard.name}: changed while it was being read; start again once it is complete")
    facts.digest = digest.hexdigest()
    return {"name": shard.name, "shard": asdict(facts)}


def _batches(shard: Shard) -> Iterator[tuple[list[Document], int]]:
    batch: list[Document] = []
    size = 0
    for document, done in shard.read():
        batch.append(document)
        size += document.size
        if size >= _BATCH_CHARACTERS or len(batch) == _BATCH_DOCUMENTS:
            yield batch, done
            batch, size = [], 0
    if batch:
        yield batch, shard.size


def _encode(work: _Work, batch: tuple[list[Document], int]) -> _Encoded:
    rows, done = batch
    facts, documents = ShardFacts(), [row for row in rows if row.content]
    for row in rows:
        facts.notes.name_unread(row.unread)
        if not row.content:
            facts.notes.count(f"{row.left_out} left out", row.where)
    encoded = work.encoder.encode(documents, facts.notes)
    table: list[passages.Passage] = []
    for document, tokens in zip(documents, encoded, strict=True):
        if len(tokens):
            table += passages.of_document(document, tokens)
        if not (tokens >= 0).any():
            facts.notes.count("Rows with no token to learn", document.where)
    joined = np.concatenate([np.empty(0, TOKEN), *encoded])
    facts.tokens, facts.largest_id = len(joined), int(max(joined.max(initial=0), ~joined.min(initial=-1)))
    facts.conversations = sum(document.stays_whole for document in documents)
    facts.first_ids = next((document.where for document in documents if isinstance(document.content, Tokens)), None)
    return _Encoded(joined.tobytes(), table, facts, done)


def _scanned(file: TokenFile) -> Iterable[_Encoded]:
    for table, largest_id in passages.of_token_file(file):
        yield _Encoded(b"", table, ShardFacts(tokens=sum(length for length, *_ in table), largest_id=largest_id))
