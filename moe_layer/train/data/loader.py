"""A run's data: the sequences of its sources, the order in which steps draw them, and a dealer."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from moe_layer.core.checks import require, require_int
from moe_layer.train.data.batch import Batch
from moe_layer.train.data.cache.corpus import Corpus
from moe_layer.train.data.cache.store import digest_of
from moe_layer.train.data.config import ONLY_SOURCE, DataConfig, DataError, naming_source
from moe_layer.train.data.dealer import Dealer
from moe_layer.train.data.opening import Opener
from moe_layer.train.data.order import Order, Pool
from moe_layer.train.data.packing import PackedSequences
from moe_layer.train.data.sequences import Concatenation, Sample
from moe_layer.train.data.source import Division, Source, divide_all
from moe_layer.train.data.state import DataState, SourceState


class HeldOutSet(NamedTuple):
    batch: Batch
    share: float  # of the training sequences, which the set's source gives


class Data:
    """The global batch of a step depends on the data, the seed and the step, and not on the ranks.

    Make one on every rank. It uses no collective: the processes that share a cache share the tokenising through it.
    `saved` is what `state` returned for the checkpoint that the weights come from. Unless the job `resumes` that run,
    the data starts afresh, and only keeps what the run held out of the same documents.
    """

    def __init__(
        self,
        config: DataConfig,
        tokenizer: Any,
        *,
        seq_len: int,
        global_batch_size: int,
        micro_batch_size: int,
        seed: int = 0,
        data_rank: int = 0,
        readers: int = 1,
        vocab_size: int | None = None,
        saved: dict[str, Any] | None = None,
        resumes: bool = True,
    ) -> None:
        config.check()
        pad_id = tokenizer.eos_token_id or 0  # a pad token may be one that the model has no row for
        self._dealer = Dealer(seq_len, micro_batch_size, pad_id, data_rank, readers)
        _check_sizes(self._dealer, global_batch_size, vocab_size)
        self.tokenizer, self._global_batch_size = tokenizer, global_batch_size
        earlier = DataState() if saved is None else DataState.from_json(saved)
        self._start = earlier if resumes else DataState()

        opener, sources = Opener(tokenizer, vocab_size, announce_wait=data_rank == 0), []
        for name, (settings, _) in config.sources().items():
            with naming_source(name):
                sources.append(Source(name, settings, seq_len, *opener.open(settings)))
        self._encoder = opener.encoder
        self._has_conversations = any(isinstance(s.data, Corpus) and s.data.facts.conversations for s in sources)
        self.stop_ids = opener.encoder.stop_ids() if self._has_conversations else []

        self._divisions: dict[str, Division] = {}
        self._at_start: dict[str, SourceState] = {}  # before this job has drawn from each source
        for source, rule, division in divide_all(sources, earlier.sources, same_run=resumes):
            place = _place_in(self._start, source.name, division.fingerprint)
            self._divisions[source.name] = division
            self._at_start[source.name] = SourceState(division.fingerprint, source.data.digest, rule, *place)

        total = sum(weight for _, weight in config.sources().values())
        self.shares = {name: weight / total for name, (_, weight) in config.sources().items()}  # of the sequences
        self._drawn_from = [name for name, share in self.shares.items() if share]
        self._training = Concatenation([self._divisions[name].training.whole for name in self._drawn_from])
        self.epoch_size = sum(len(self._divisions[name].training) for name in self._drawn_from)
        self._require_enough()
        parts = [(self._divisions[name].fingerprint, round(self.shares[name], 12)) for name in self._drawn_from]
        self.fingerprint = parts[0][0] if len(parts) == 1 else digest_of(parts)
        drawn = self._start.drawn if self._start.fingerprint == self.fingerprint else 0
        self._order = Order([self._pool(name) for name in self._drawn_from], seed, drawn)

    @property
    def is_mix(self) -> bool:
        return ONLY_SOURCE not in self.shares

    @property
    def summary(self) -> str:
        """A line for each source, which names all that is not used as it was written."""
        if not self.is_mix:
            return self._divisions[ONLY_SOURCE].summary
        lines = (f"  {name}, {self.shares[name]:.2%}: {division.summary}" for name, division in self._divisions.items())
        return "\n".join(["a mix, with these shares of the sequences", *lines])

    def batch(self, step: int) -> Batch:
        """Steps count from 1. A source's epoch takes each of its sequences once, and the next starts in mid-batch."""
        sources, indices = self._draw(step)
        for source, name in enumerate(self._drawn_from):
            is_own = sources == source
            indices[is_own] = self._training.starts[source] + self._divisions[name].training.in_whole(indices[is_own])
        return self._dealer.deal(self._training, indices)

    def sources_of(self, step: int) -> list[str]:
        """Returns the source of each sequence in the step's global batch."""
        return [self._drawn_from[source] for source in self._draw(step)[0]]

    def held_out(self, source: str | None = None) -> Batch | None:
        """Returns what an evaluation reads of one source, or of all. It is the same for every seed."""
        samples = [division.held_out for name, division in self._divisions.items() if source in (None, name)]
        joined = Concatenation([sample.whole for sample in samples])
        parts = zip(joined.starts, samples, strict=False)
        indices = np.concatenate([start + sample.in_whole(np.arange(len(sample))) for start, sample in parts])
        return self._dealer.deal(joined, indices) if len(indices) else None

    def held_out_sets(self) -> dict[str, HeldOutSet]:
        """Returns them by name, for the sources that hold something out."""
        batches = {name: self.held_out(name) for name in self.shares}
        return {name: HeldOutSet(batch, self.shares[name]) for name, batch in batches.items() if batch is not None}

    def prompt_ids(self, text: str) -> list[int]:
        """A model that learns conversations is asked the text, and any other goes on with it."""
        return self._encoder.prompt_ids(
            text, as_question=self._has_conversations and bool(self.tokenizer.chat_template)
        )

    def state(self, step: int) -> dict[str, Any]:
        """Returns the JSON that a later `Data` takes as `saved`, to go on after `step`."""
        sources = {name: replace(self._at_start[name], drawn=drawn) for name, drawn in self._taken(step).items()}
        present = {source.fingerprint for source in sources.values()}  # perhaps under new names
        absent = {name: source for name, source in self._start.sources.items() if source.fingerprint not in present}
        return DataState(step, self.fingerprint, self._drawn(step), absent | sources).to_json()

    def epochs(self, step: int) -> float:
        """Counts from when the data last changed. An epoch of a mix is as many sequences as its sources hold."""
        return self._drawn(step) / self.epoch_size

    def source_epochs(self, step: int) -> dict[str, float]:
        """Returns the passes over each source of a mix, up to and including `step`."""
        taken = self._taken(step) if self.is_mix else {}
        return {name: count / max(len(self._divisions[name].training), 1) for name, count in taken.items()}

    def steps_for(self, epochs: float) -> int:
        """Returns the step that completes so many passes over the data."""
        sequences = math.ceil(round(epochs * self.epoch_size, 6))  # 1.1 × 10 is a little above 11
        return self._start.step + math.ceil((sequences - self._order.start) / self._global_batch_size)

    def epoch_totals(self) -> tuple[int, int] | None:
        """Returns the real tokens and the targets in all training sequences, unless that takes reading them all."""
        tokens = targets = 0
        for name in self._drawn_from:
            training = self._divisions[name].training
            if not isinstance(whole := training.whole, PackedSequences):
                return None
            set_aside = whole.totals(Sample.of(whole).in_whole(np.arange(training.places.start)))
            tokens, targets = tokens + whole.tokens - set_aside[0], targets + whole.targets - set_aside[1]
        return tokens, targets

    def _pool(self, name: str) -> Pool:
        state = self._at_start[name]
        return Pool(len(self._divisions[name].training), self.shares[name], state.drawn, state.since)

    def _drawn(self, step: int) -> int:
        """Earlier jobs may have had another batch size."""
        return self._order.start + (step - self._start.step) * self._global_batch_size

    def _taken(self, step: int) -> dict[str, int]:
        """Returns the sequences that each source has given, up to and including `step`."""
        counts = self._order.taken(np.array([self._drawn(step)]))[:, 0].tolist()
        taken = dict(zip(self._drawn_from, counts, strict=True))
        return {name: taken.get(name, state.drawn) for name, state in self._at_start.items()}

    def _draw(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        require_int("step", step, 1)
        return self._order.between(self._drawn(step - 1), self._drawn(step))

    def _require_enough(self) -> None:
        divisions = [self._divisions[name] for name in self._drawn_from]
        scarce = min(divisions, key=lambda division: len(division.training))
        if self.epoch_size < self._global_batch_size or not len(scarce.training):
            raise DataError(
                f"too little data for one batch of {self._global_batch_size:,} sequences: {scarce.summary}. "
                "Add data, lower train.global_batch_size, or change train.seq_len"
            )


def seq_len_for(config: DataConfig, tokenizer: Any, *, at_least: int, at_most: int) -> int:
    """Returns `at_least`, doubled until every conversation fits in a sequence, but no more than `at_most`."""
    config.check()
    opener, seq_len = Opener(tokenizer), at_least
    for name, (settings, _) in config.sources().items():
        with naming_source(name):
            for data in opener.open(settings):
                while isinstance(data, Corpus) and seq_len < data.longest_conversation - 1:  # the last is only a label
                    seq_len *= 2
    return min(seq_len, at_most)


def _place_in(start: DataState, name: str, fingerprint: str) -> tuple[int, int]:
    """Returns how many of these sequences the run has drawn, under any name, and the step since which it has them."""
    states = [start.sources[name]] if name in start.sources else []
    same = (state for state in (*states, *start.sources.values()) if state.fingerprint == fingerprint)
    return next(((state.drawn, state.since) for state in same), (0, start.step))


def _check_sizes(dealer: Dealer, global_batch_size: int, vocab_size: int | None) -> None:
    require_int("train.seq_len", dealer.seq_len, 1)
    require_int("train.global_batch_size", global_batch_size, 1)
    require_int("train.micro_batch_size", dealer.micro_batch_size, 1)
    require(0 <= dealer.data_rank < dealer.readers, "data_rank", f"below readers, {dealer.readers}", dealer.data_rank)
    require(
        global_batch_size % (dealer.micro_batch_size * dealer.readers) == 0,
        "train.global_batch_size",
        f"a multiple of train.micro_batch_size × ranks = {dealer.micro_batch_size} × {dealer.readers}",
        global_batch_size,
    )
    if vocab_size is not None and dealer.pad_id >= vocab_size:
        raise DataError(
            f"the tokenizer gives id {dealer.pad_id:,}, but the model's vocabulary has {vocab_size:,} entries; "
            "set data.tokenizer to the model's own"
        )
