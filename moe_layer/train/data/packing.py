"""Packs a corpus into sequences of one length. Only an index is stored, so another length tokenises nothing.

pieces.bin      int64 [pieces, 2]: where a piece of a document starts in the corpus, and its length
sequences.bin   int64 [sequences, 4]: the first piece, the number of pieces, real tokens, targets
"""

import bisect
import itertools
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from moe_layer.train.data.checked import CheckedArray, check_whole
from moe_layer.train.data.corpus import INDEX, Corpus
from moe_layer.train.data.encoder import TOKEN
from moe_layer.train.data.store import Facts, build_once

_WINDOW = 8192  # pieces that best fit chooses among


class Piece(NamedTuple):
    start: int
    length: int
    targets: int


class Sequences:
    """Text fills every sequence, and is cut where one ends. A conversation stays whole if it fits in one."""

    def __init__(self, corpus: Corpus, seq_len: int, *, packs: bool = True, overlong: str = "split") -> None:
        self.variant = ("" if packs else "-unpacked") + ("" if overlong == "split" else f"-{overlong}")
        folder = corpus.folder / f"sequences-{seq_len}{self.variant}"
        facts = build_once(folder, lambda draft: _write(corpus, seq_len, packs, overlong, draft), on_wait=lambda: None)
        self.corpus = corpus
        self.count: int = facts["sequences"]
        self.too_long: int = facts["too_long"]  # conversations that `overlong` applied to
        if self.count:  # an empty file cannot be mapped
            self._tokens = CheckedArray(corpus.folder / "tokens.bin", TOKEN)
            self._pieces = CheckedArray(folder / "pieces.bin", INDEX, 2)
            self._table = CheckedArray(folder / "sequences.bin", INDEX, 4)

    def totals(self, indices: np.ndarray) -> tuple[int, int]:
        """Real tokens and targets, without reading a token: each rank needs them for the whole batch."""
        rows = np.concatenate([self._table.rows(index, 1) for index in indices.tolist()])
        tokens, targets = rows[:, 2:].sum(0).tolist()
        return tokens, targets

    def all_totals(self) -> tuple[int, int]:
        sums = sum(self._table.rows(start, _WINDOW)[:, 2:].sum(0) for start in range(0, self.count, _WINDOW))
        tokens, targets = np.asarray(sums).tolist()
        return tokens, targets

    def pieces(self, index: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each piece's stored tokens, and those that follow them (one fewer at the end of the corpus)."""
        first, count = self._table.rows(index, 1)[0, :2].tolist()
        for start, length in self._pieces.rows(first, count).tolist():
            tokens = self._tokens.rows(start, length + 1)[:, 0]
            yield tokens[:length], tokens[1:]


def _write(corpus: Corpus, seq_len: int, packs: bool, overlong: str, folder: Path) -> Facts:
    for name in ("tokens.bin", "lengths.bin"):
        check_whole(corpus.folder / name)
    sequences = pieces = 0
    cut = _cut_only_if_too_long(corpus, seq_len, overlong)
    if not packs:
        packed: Iterator[list[Piece]] = ([piece] for piece in cut)
    else:
        packed = _keep_whole(cut, seq_len) if corpus.conversations else _fill(corpus, seq_len)
    with open(folder / "pieces.bin", "wb") as piece_file, open(folder / "sequences.bin", "wb") as sequence_file:
        for sequence in packed:
            if targets := sum(piece.targets for piece in sequence):
                piece_file.writelines(struct.pack("<2q", piece.start, piece.length) for piece in sequence)
                tokens = sum(piece.length for piece in sequence)
                sequence_file.write(struct.pack("<4q", pieces, len(sequence), tokens, targets))
                sequences, pieces = sequences + 1, pieces + len(sequence)
    too_long = sum(_is_overlong(document, seq_len) for document in corpus.read()) if corpus.conversations else 0
    return {"sequences": sequences, "too_long": too_long}


def _piece(document: np.ndarray, start: int, at: int, length: int) -> Piece:
    return Piece(start + at, length, int(np.count_nonzero(document[at + 1 : at + length + 1] >= 0)))


def _fill(corpus: Corpus, seq_len: int) -> Iterator[list[Piece]]:
    sequence: list[Piece] = []
    start, room = 0, seq_len
    for document in corpus.read():
        at = 0
        while length := min(room, len(document) - at):
            sequence.append(_piece(document, start, at, length))
            at, room = at + length, room - length
            if not room:
                yield sequence
                sequence, room = [], seq_len
        start += len(document)
    yield sequence


def _keep_whole(pieces: Iterator[Piece], seq_len: int) -> Iterator[list[Piece]]:
    while window := list(itertools.islice(pieces, _WINDOW)):
        yield from _best_fit(window, seq_len)


def _is_overlong(document: np.ndarray, seq_len: int) -> bool:
    """Plain text, which is all targets, is always split."""
    return len(document) - 1 > seq_len and bool((document[1:] < 0).any())


def _cut_only_if_too_long(corpus: Corpus, seq_len: int, overlong: str) -> Iterator[Piece]:
    start = 0
    for document in corpus.read():
        kept = {"truncate": seq_len, "drop": 0}.get(overlong) if _is_overlong(document, seq_len) else None
        for at in range(0, len(document) if kept is None else kept, seq_len):
            if (piece := _piece(document, start, at, min(seq_len, len(document) - at))).targets:
                yield piece
        start += len(document)


def _best_fit(pieces: list[Piece], seq_len: int) -> list[list[Piece]]:
    """Longest first, each into the fullest sequence that has room for it."""
    sequences: list[list[Piece]] = []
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
