"""Packs documents into sequences of one length. Only an index is stored, so another length tokenises nothing.

pieces.bin      int64 [pieces, 2]: where a piece of a document starts in the corpus, and its length
sequences.bin   int64 [sequences, 4]: the first piece, the number of pieces, real tokens, targets
"""

import bisect
import hashlib
import itertools
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

from moe_layer.train.data.cache import store
from moe_layer.train.data.cache.checked import CheckedArray
from moe_layer.train.data.cache.corpus import Corpus, Span
from moe_layer.train.data.cache.passages import INDEX
from moe_layer.train.data.held_out import Selection

_WINDOW = 8192  # pieces that best fit chooses among


@dataclass(frozen=True)
class Packing:
    seq_len: int
    packs: bool = True  # False: each document has sequences of its own
    overlong: str = "truncate"  # as `data.overlong`


class PackedSequences:
    """Text fills every sequence, and is cut where one ends. A conversation stays whole if it fits in one."""

    def __init__(self, corpus: Corpus, selection: Selection, packing: Packing) -> None:
        folder = (
            corpus.folder / f"sequences-{packing.seq_len}-{store.digest_of([selection.identity(), asdict(packing)])}"
        )
        facts = store.build_once(folder, lambda draft: _write(corpus, corpus.spans(selection.holds), packing, draft))
        self._tokens, self._count = corpus.tokens, facts["sequences"]
        self.digest = store.digest_of([corpus.digest, facts["digest"], packing.seq_len])
        self.tokens: int = facts["tokens"]
        self.targets: int = facts["targets"]
        self.overlong: dict[str, int] = facts["overlong"]  # how many conversations met each fate
        if self._count:  # an empty file cannot be mapped
            self._pieces = CheckedArray(folder / "pieces.bin", INDEX, 2)
            self._table = CheckedArray(folder / "sequences.bin", INDEX, 4)

    def __len__(self) -> int:
        return self._count

    def pieces(self, index: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first, count = self._table.rows(index, 1)[0, :2].tolist()
        for start, length in self._pieces.rows(first, count).tolist():
            tokens = self._tokens.read(start, length + 1)
            yield tokens[:length], tokens[1:]

    def totals(self, indices: np.ndarray) -> tuple[int, int]:
        rows = [self._table.rows(index, 1)[0].tolist() for index in indices.tolist()]
        return sum(row[2] for row in rows), sum(row[3] for row in rows)


def _write(corpus: Corpus, documents: Iterator[Span], packing: Packing, folder: Path) -> store.Facts:
    overlong: Counter[str] = Counter()
    cut = (piece for document in documents for piece in _cut_if_too_long(corpus, document, packing, overlong))
    packed: Iterable[list[Span]]
    if not packing.packs:
        packed = ([piece] for piece in cut)
    else:
        packed = _keep_whole(cut, packing.seq_len) if corpus.facts.conversations else _fill(documents, packing.seq_len)
    totals, pieces, digest = dict.fromkeys(("sequences", "tokens", "targets"), 0), 0, hashlib.sha256()
    with open(folder / "pieces.bin", "wb") as piece_file, open(folder / "sequences.bin", "wb") as sequence_file:
        for sequence in packed:
            if targets := sum(piece.targets for piece in sequence):
                tokens = sum(piece.length for piece in sequence)
                places = b"".join(struct.pack("<2q", piece.start, piece.length) for piece in sequence)
                piece_file.write(places)
                sequence_file.write(row := struct.pack("<4q", pieces, len(sequence), tokens, targets))
                digest.update(places + row)
                pieces += len(sequence)
                for name, amount in (("sequences", 1), ("tokens", tokens), ("targets", targets)):
                    totals[name] += amount
    return {**totals, "overlong": overlong, "digest": digest.hexdigest()}


def _piece_of_text(document: Span, at: int, length: int) -> Span:
    return Span(document.start + at, length, min(length, document.targets - at))


def _fill(documents: Iterator[Span], seq_len: int) -> Iterator[list[Span]]:
    sequence: list[Span] = []
    room = seq_len
    for document in documents:
        at = 0
        while length := min(room, document.length - at):
            sequence.append(_piece_of_text(document, at, length))
            at, room = at + length, room - length
            if not room:
                yield sequence
                sequence, room = [], seq_len
    yield sequence


def _cut_if_too_long(corpus: Corpus, document: Span, packing: Packing, fates: Counter[str]) -> Iterator[Span]:
    """Yields the pieces that have a target. Plain text is always split; `fates` counts what a conversation loses."""
    seq_len = packing.seq_len
    places = [(at, min(seq_len, document.length - at)) for at in range(0, document.length, seq_len)]
    if not document.has_prompt:
        pieces = [_piece_of_text(document, at, length) for at, length in places]
    elif document.length - 1 <= seq_len:  # the last token is only a label
        pieces = [document._replace(length=places[0][1])]
    else:
        is_target = corpus.tokens.read(document.start, document.length)[1:] >= 0
        kept = {"drop": [], "truncate": places[:1], "split": places}[packing.overlong]
        pieces = [Span(document.start + at, length, int(is_target[at : at + length].sum())) for at, length in kept]
        if not any(piece.targets for piece in pieces):
            fates["dropped"] += 1
        elif pieces[0].targets < document.targets:
            fates["split" if packing.overlong == "split" else "truncated"] += 1
    return (piece for piece in pieces if piece.targets)


def _keep_whole(pieces: Iterator[Span], seq_len: int) -> Iterator[list[Span]]:
    while window := list(itertools.islice(pieces, _WINDOW)):
        yield from _best_fit(window, seq_len)


def _best_fit(pieces: list[Span], seq_len: int) -> list[list[Span]]:
    """Puts each piece, the longest first, into the fullest sequence that has room for it."""
    sequences: list[list[Span]] = []
    rooms: list[tuple[int, int]] = []  # (room, sequence), sorted
    for piece in sorted(pieces, key=lambda piece: -piece.length):
        if (found := bisect.bisect_left(rooms, (piece.length, 0))) < len(rooms):
            room, index = rooms.pop(found)
        else:
            room, index = seq_len, len(sequences)
            sequences.append([])
        sequences[index].append(piece)
        bisect.insort(rooms, (room - piece.length, index))
    return sequences
