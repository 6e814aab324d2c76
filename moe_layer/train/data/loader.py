"""Chooses the sequences of each step and of the held-out set, and deals them to ranks."""

import hashlib
import math
from typing import Any

import numpy as np

from moe_layer.core.checks import require, require_int
from moe_layer.train.data.batch import NO_SEQUENCE, Batch, collate
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.corpus import tokenise
from moe_layer.train.data.encoder import Encoder
from moe_layer.train.data.packing import Sequences
from moe_layer.train.data.shuffle import shuffled
from moe_layer.train.data.sources import Files, Source, training_source


class Data:
    """A run's data. The global batch of a step depends on the seed and the step, and not on the ranks.

    Make one on every rank. It uses no collective: of the processes that share a cache, one tokenises and the rest wait.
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
        rank: int = 0,
        world_size: int = 1,
        vocab_size: int | None = None,
        data_rank: int = 0,
        readers: int = 1,
        saved: dict[str, Any] | None = None,
        resumes: bool = True,
    ) -> None:
        rank, world_size = max(rank, data_rank), max(world_size, readers)
        config.check()
        require_int("train.seq_len", seq_len, 1)
        require_int("train.global_batch_size", global_batch_size, 1)
        require_int("train.micro_batch_size", micro_batch_size, 1)
        require(0 <= rank < world_size, "rank", f"below the world size, {world_size}", rank)
        require(
            global_batch_size % (micro_batch_size * world_size) == 0,
            "train.global_batch_size",
            f"a multiple of train.micro_batch_size × ranks = {micro_batch_size} × {world_size}",
            global_batch_size,
        )
        self._seq_len, self._global_batch_size, self._micro_batch_size = seq_len, global_batch_size, micro_batch_size
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._shift = 0  # in sequences, from earlier steps of another batch size
        self._pad_id = tokenizer.eos_token_id or 0  # a pad token may be one that the model has no row for

        source = training_source(config)
        eval_source = None if config.eval_path is None else Files(config.eval_path, config, "data.eval_path")
        if isinstance(source, Files) and eval_source and (both := source.shared_with(eval_source)):
            raise DataError(f"{both} is in both data.path and data.eval_path; narrow data.path with a glob")
        encoder = Encoder(tokenizer)

        def prepare(source: Source) -> Sequences:
            corpus = tokenise(source, encoder, config, announce_wait=rank == 0)
            if vocab_size is not None and (largest := max(corpus.largest_id, self._pad_id)) >= vocab_size:
                raise DataError(
                    f"the tokenizer gives id {largest:,}, but the model's vocabulary has {vocab_size:,} entries; "
                    "set data.tokenizer to the model's own"
                )
            return Sequences(corpus, seq_len, packs=config.pack is not False, overlong=config.overlong)

        self._training = prepare(source)
        self._evaluation = prepare(eval_source) if eval_source else self._training
        share = 1 if eval_source else config.eval_fraction
        self._held_out = min(math.ceil(share * self._evaluation.count), config.eval_sequences)
        self._set_aside = 0 if eval_source else self._held_out
        self.epoch_size = self._training.count - self._set_aside

        corpus = self._training.corpus
        amount = (
            f"{corpus.documents:,} document{'s' * (corpus.documents > 1)}, {corpus.tokens:,} tokens; "
            f"{self.epoch_size:,} sequences of {seq_len:,} to train on and {self._held_out:,} held out"
        )
        if self.epoch_size < global_batch_size:
            raise DataError(
                f"too little data for one batch of {global_batch_size:,} sequences: {source.name} has {amount}. "
                "Add data, or lower train.global_batch_size or train.seq_len"
            )
        notes = corpus.left_out.sentences()
        if self._training.too_long:
            fate = {"split": "cut", "truncate": "truncated", "drop": "dropped"}[config.overlong]
            notes.append(f"Documents {fate} because they are longer than train.seq_len: {self._training.too_long:,}")
        self.summary = ". ".join([f"{source.name}: {amount}", *notes])
        self.stop_ids = encoder.stop_ids() if corpus.conversations else []
        # Of the tokens, so that files may move between a checkpoint and its resume.
        packed = f"{corpus.digest} {seq_len} {self._set_aside}{self._training.variant}"
        self.fingerprint = hashlib.sha256(packed.encode()).hexdigest()[:16]
        if saved is not None and resumes:
            self.continue_from(saved["step"], saved["drawn"])

    def state(self, step: int) -> dict[str, Any]:
        """Returns the JSON that a later `Data` takes as `saved`, to go on after `step`."""
        return {"step": step, "drawn": self.drawn(step), "fingerprint": self.fingerprint}

    def epoch_totals(self) -> tuple[int, int]:
        """The real tokens and the targets of one pass over the training sequences."""
        held_out = _split_order(self._training, np.arange(self._set_aside))
        tokens, targets = self._training.all_totals()
        fewer = self._training.totals(held_out) if self._set_aside else (0, 0)
        return tokens - fewer[0], targets - fewer[1]

    def batch(self, step: int) -> Batch:
        """Steps count from 1. An epoch visits each training sequence once, and the next starts in mid-batch."""
        require_int("step", step, 1)
        drawn = np.arange(self.drawn(step - 1), self.drawn(step))
        epochs, places = np.divmod(drawn, self.epoch_size)
        order = [shuffled(places[epochs == n], self.epoch_size, f"{self._seed} {n}") for n in np.unique(epochs)]
        return self._deal(self._training, _split_order(self._training, self._set_aside + np.concatenate(order)))

    def held_out(self) -> Batch | None:
        """The whole held-out set, the same for every seed. Sequences of padding give all ranks equal work."""
        if not self._held_out:
            return None
        return self._deal(self._evaluation, _split_order(self._evaluation, np.arange(self._held_out)))

    def drawn(self, step: int) -> int:
        """How many sequences the steps up to `step` take."""
        return step * self._global_batch_size + self._shift

    def continue_from(self, step: int, drawn: int) -> None:
        """The steps up to `step` took that many sequences, perhaps in batches of another size."""
        self._shift = drawn - step * self._global_batch_size

    def epochs(self, step: int) -> float:
        return self.drawn(step) / self.epoch_size

    def steps_for(self, epochs: float) -> int:
        """The step that completes so many passes over the data."""
        sequences = math.ceil(round(epochs * self.epoch_size, 6))  # 1.1 × 10 is a little above 11
        return math.ceil((sequences - self._shift) / self._global_batch_size)

    def _deal(self, sequences: Sequences, indices: np.ndarray) -> Batch:
        """In turn, so that a micro-batch of a given size holds the same sequences on any number of ranks."""
        missing = -len(indices) % (self._world_size * self._micro_batch_size)
        dealt = np.pad(indices, (0, missing), constant_values=NO_SEQUENCE)
        mine = dealt.reshape(-1, self._world_size, self._micro_batch_size)[:, self._rank]
        micro_batches = [collate(sequences, rows, self._seq_len, self._pad_id) for rows in mine]
        return Batch(micro_batches, *sequences.totals(indices))


def seq_len_for(config: DataConfig, tokenizer: Any, *, at_least: int, at_most: int) -> int:
    """Returns `at_least`, doubled until every conversation fits in a sequence, but no more than `at_most`."""
    corpus = tokenise(training_source(config), Encoder(tokenizer), config, announce_wait=False)
    longest = max((len(document) - 1 for document in corpus.read() if (document[1:] < 0).any()), default=0)
    while at_least < longest:
        at_least *= 2
    return min(at_least, at_most)


def _split_order(sequences: Sequences, places: np.ndarray) -> np.ndarray:
    """One fixed shuffle. The held-out set is its start, and the training set the rest."""
    return shuffled(places, sequences.count, "held out")
