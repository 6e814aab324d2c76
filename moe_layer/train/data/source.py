"""One source of a run's data, divided into the sequences to train on and those that are held out."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from moe_layer.train.data import held_out
from moe_layer.train.data.cache import store
from moe_layer.train.data.cache.corpus import Corpus
from moe_layer.train.data.config import DataConfig
from moe_layer.train.data.held_out import BY_CONTENT, BY_POSITION, EVERYTHING, FILE_ENDS, HoldOut, Selection
from moe_layer.train.data.notes import counted
from moe_layer.train.data.opening import Unscanned
from moe_layer.train.data.packing import PackedSequences, Packing
from moe_layer.train.data.sequences import CutStream, Sample, Sequences
from moe_layer.train.data.state import SourceState


class Division(NamedTuple):
    training: Sample
    held_out: Sample  # as much of it as an evaluation reads
    fingerprint: str  # of the training sequences, so that files may move between a checkpoint and its resume
    summary: str


@dataclass
class Source:
    name: str
    config: DataConfig
    seq_len: int
    data: Corpus | Unscanned
    eval_data: Corpus | Unscanned | None

    def hold_out_after(self, earlier: Mapping[str, SourceState], *, same_run: bool) -> HoldOut:
        """Returns the rule for what to hold out, given the sources that the weights have been trained on."""
        way, share = FILE_ENDS if isinstance(self.data, Unscanned) else BY_CONTENT, self._asked_share
        files = self.data.file_keys if isinstance(self.data, Unscanned) else []
        rules = [state.hold_out for state in earlier.values()]
        by_name = [earlier[self.name]] if self.name in earlier else []
        for state in (*by_name, *earlier.values()):
            if state.hold_out.way == BY_POSITION and way == BY_CONTENT:
                if state.fingerprint == self._by_position.fingerprint:
                    return state.hold_out
            elif state.digest == self.data.digest:
                return state.hold_out.narrowed(way, share, files)
        if same_run and by_name:
            return by_name[0].hold_out.narrowed(way, share, files)
        if same_run and (rule := held_out.for_new_source(way, share, files, rules)):
            return rule
        if isinstance(self.data, Unscanned):
            return HoldOut(way, share, files=files)
        return held_out.for_unseen_corpus(self.data, share, self.seq_len)

    def held_out_keys(self, rule: HoldOut, beyond_share: float) -> np.ndarray:
        """Returns the keys of held-out documents that a source which holds out only `beyond_share` could train on."""
        if isinstance(self.eval_data, Corpus):
            return self.eval_data.keys(EVERYTHING.holds)
        if isinstance(self.data, Corpus) and rule.share > beyond_share:
            return self.data.keys(Selection.held_out_by(rule).holds)
        return np.array(rule.keys, np.int64)

    def divide(self, rule: HoldOut, forbidden: np.ndarray) -> Division:
        """`forbidden` are the keys of what any source of the run holds out."""
        if rule.way == BY_POSITION:
            return self._by_position
        training: Sequences
        rest: Sequences
        remarks = []
        if isinstance(self.data, Unscanned):
            training, rest = (CutStream(stream, self.seq_len) for stream in self.data.divided(rule.share))
            fingerprint = store.digest_of([self.data.digest, rule.share, self.seq_len])
        else:
            own = Selection.held_out_by(rule)
            training = PackedSequences(self.data, own.rest(forbidden), self._packing)
            rest, fingerprint = PackedSequences(self.data, own, self._packing), training.digest
            if copies := self._copies_of(forbidden, own):
                remarks.append(f"Documents left out because they are held out elsewhere: {copies:,}")
        if self._asked_share and not len(rest):
            cause = (
                "the weights have been trained on what would be" if not (rule.share or rule.keys) else "it is too small"
            )
            remarks.append(f"Nothing is held out, because {cause}; data.eval_path names files to evaluate on")
        return self._division(Sample.of(training), Sample.of(rest), fingerprint, remarks)

    @property
    def _asked_share(self) -> float:
        return self.config.eval_fraction if self.eval_data is None else 0

    @property
    def _packing(self) -> Packing:
        return Packing(self.seq_len, self.config.pack is not False, self.config.overlong)

    @cached_property
    def _by_position(self) -> Division:
        """Runs that began by holding out a sample of all sequences go on so. Their fingerprint is made as it was."""
        corpus, packing = self.data, self._packing
        assert isinstance(corpus, Corpus)
        whole = PackedSequences(corpus, EVERYTHING, packing)
        set_aside = min(math.ceil(self._asked_share * len(whole)), self.config.eval_sequences)
        digest = store.build_once(corpus.folder / "digest", lambda _: {"sha256": _digest_of_tokens(corpus)})["sha256"]
        variant = ("" if packing.packs else "-unpacked") + (
            "" if packing.overlong == "split" else f"-{packing.overlong}"
        )
        fingerprint = hashlib.sha256(f"{digest} {self.seq_len} {set_aside}{variant}".encode()).hexdigest()[:16]
        training, sample = Sample(whole, range(set_aside, len(whole))), Sample(whole, range(set_aside))
        return self._division(training, sample, fingerprint, [])

    def _copies_of(self, forbidden: np.ndarray, own: Selection) -> int:
        assert isinstance(self.data, Corpus)
        listed = Selection(keys=np.unique(forbidden[~own.holds(forbidden)]))
        return sum(int(listed.holds(block[:, 2]).sum()) for block in self.data.passages()) if len(listed.keys) else 0

    def _division(self, training: Sample, set_aside: Sample, fingerprint: str, remarks: list[str]) -> Division:
        if isinstance(self.eval_data, Unscanned):
            set_aside = Sample.of(CutStream(self.eval_data.divided(0)[0], self.seq_len))
        elif self.eval_data is not None:
            set_aside = Sample.of(PackedSequences(self.eval_data, EVERYTHING, self._packing))
        evaluated = Sample(set_aside.whole, set_aside.places[: self.config.eval_sequences])

        amounts = (
            f"{counted(len(training), 'sequence')} of {self.seq_len:,} to train on and {len(set_aside):,} held out"
        )
        if len(evaluated) < len(set_aside):
            amounts += f", of which {len(evaluated):,} are evaluated"
        sentences = [f"{_describe(self.data)}; {amounts}", *_notes_on(self.data), *remarks]
        if self.eval_data is not None:
            sentences += [f"Held out is {_describe(self.eval_data)}", *_notes_on(self.eval_data)]
        packed = {each.whole for each in (training, set_aside) if isinstance(each.whole, PackedSequences)}
        for fate, count in sorted(sum((Counter(each.overlong) for each in packed), Counter()).items()):
            sentences.append(f"Conversations {fate} because they are longer than train.seq_len: {count:,}")
        return Division(training, evaluated, fingerprint, ". ".join(sentences))


def divide_all(
    sources: list[Source], earlier: Mapping[str, SourceState], *, same_run: bool
) -> Iterator[tuple[Source, HoldOut, Division]]:
    """Divides the sources together, so that none trains on its copy of a document that another holds out."""
    rules = [(source, source.hold_out_after(earlier, same_run=same_run)) for source in sources]
    least_share = min(rule.share for _, rule in rules)
    forbidden = np.concatenate([source.held_out_keys(rule, least_share) for source, rule in rules])
    return ((source, rule, source.divide(rule, forbidden)) for source, rule in rules)


def _describe(data: Corpus | Unscanned) -> str:
    if isinstance(data, Unscanned):
        return f"{data.name}: {sum(file.count for file in data.files):,} tokens"
    return f"{data.name}: {counted(data.documents, 'document')}, {data.facts.tokens:,} tokens"


def _notes_on(data: Corpus | Unscanned) -> list[str]:
    return data.facts.notes.sentences() if isinstance(data, Corpus) else []


def _digest_of_tokens(corpus: Corpus) -> str:
    digest = hashlib.sha256()
    for start, length, _ in corpus.spans(EVERYTHING.holds):
        digest.update(length.to_bytes(8, "little") + corpus.tokens.read(start, length).tobytes())
    return digest.hexdigest()
