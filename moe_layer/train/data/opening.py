"""Opens what a source's settings name: finds the files, and tokenises those that the cache lacks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from moe_layer.train.data.cache.corpus import Corpus
from moe_layer.train.data.cache.store import digest_of
from moe_layer.train.data.cache.tokenising import tokenise
from moe_layer.train.data.config import DataConfig, DataError
from moe_layer.train.data.encoding.encoder import Encoder
from moe_layer.train.data.reading.datasets import Dataset, Shard, StandardLibrary, file_shards, hub_dataset
from moe_layer.train.data.reading.files import Files, find_files
from moe_layer.train.data.reading.token_files import TokenFile
from moe_layer.train.data.sequences import Stretch, TokenStream
from moe_layer.train.data.tokenizer import require_named

MOST_TOKENS_SCANNED = 1 << 28  # token files with more than this between them are not read before the first step
_SAMPLES, _SAMPLE_TOKENS = 8, 1024  # of each of those, for their keys
_FARTHEST_BORDER = 1 << 16  # tokens


@dataclass(frozen=True)
class Unscanned:
    """Token files that are too large to be read through, so that nothing is known of their documents."""

    name: str
    files: list[TokenFile]

    @cached_property
    def file_keys(self) -> list[int]:
        """A hash of each file's length and of a few places in it."""
        keys = []
        for file in self.files:
            digest = hashlib.blake2b(file.count.to_bytes(8, "little"), digest_size=7)
            for start in np.linspace(0, max(file.count - _SAMPLE_TOKENS, 0), _SAMPLES, dtype=np.int64).tolist():
                digest.update(file.read(start, _SAMPLE_TOKENS).data)
            keys.append(int.from_bytes(digest.digest(), "little"))
        return keys

    @property
    def digest(self) -> str:
        return digest_of(self.file_keys)

    def divided(self, share: float) -> tuple[TokenStream, TokenStream]:
        """Returns the files without their ends, and the ends: that share of each, from the start of a document on."""
        starts, ends = [], []
        for file in self.files:
            border = file.count - round(share * file.count)
            if border < file.count:
                border += int(np.argmax(file.read(border, _FARTHEST_BORDER) < 0))  # 0 if no document starts there
            starts.append(Stretch(file.read, 0, border))
            ends.append(Stretch(file.read, border, file.count))
        return TokenStream(starts), TokenStream(ends)


@dataclass(frozen=True)
class Opener:
    tokenizer: Any
    vocab_size: int | None = None  # the model's, if it is known
    announce_wait: bool = False

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer)

    def open(self, config: DataConfig) -> tuple[Corpus | Unscanned, Corpus | Unscanned | None]:
        """Returns the data to train on, and that of `data.eval_path`."""
        files = None if config.path is None else find_files(config)
        held_out = None if config.eval_path is None else find_files(config, held_out=True)
        if files and held_out:
            both = {path.resolve() for path in files.paths} & {path.resolve() for path in held_out.paths}
            if both:
                raise DataError(f"{min(both)} is in both data.path and data.eval_path; narrow data.path with a glob")
        if files is not None:
            training = self._of_files(files, config)
        elif config.dataset is not None:
            training = self._tokenised(hub_dataset(config), config)
        else:
            training = self._tokenised(Dataset(StandardLibrary.name, [StandardLibrary()]), config)
        return training, None if held_out is None else self._of_files(held_out, replace(config, split="validation"))

    def _of_files(self, files: Files, config: DataConfig) -> Corpus | Unscanned:
        if not files.hold_tokens:
            return self._tokenised(Dataset(files.name, file_shards(files.paths, config)), config)
        require_named(self.tokenizer, config, str(files.paths[0]))
        ids = {"end_id": self.tokenizer.eos_token_id, "vocab_size": self.vocab_size or np.iinfo(np.int32).max}
        token_files = [TokenFile(path, config.token_dtype, **ids) for path in files.paths]
        if sum(file.count for file in token_files) > MOST_TOKENS_SCANNED and config.pack is not False:
            return Unscanned(files.name, token_files)
        return self._tokenised(Dataset(files.name, []), config, token_files)

    def _tokenised(self, dataset: Dataset, config: DataConfig, token_files: list[TokenFile] | None = None) -> Corpus:
        shards: Sequence[Shard | TokenFile] = token_files or dataset.shards
        entries = tokenise(dataset.name, shards, self.encoder, config, announce_wait=self.announce_wait)
        if not any(entry.facts.tokens for entry in entries):
            reasons = [sentence for entry in entries[:1] for sentence in entry.facts.notes.sentences()]
            raise DataError(". ".join([f"{dataset.name}: holds no text", *reasons]))
        for shard, (_, facts) in zip(shards, entries, strict=True):
            if facts.first_ids is not None:
                require_named(self.tokenizer, config, facts.first_ids)
            if self.vocab_size is not None and facts.largest_id >= self.vocab_size:
                raise DataError(
                    f"{shard.name}: gives id {facts.largest_id:,}, but the model's vocabulary has {self.vocab_size:,} "
                    "entries; set data.tokenizer to the model's own"
                )
        return Corpus(dataset.name, entries, config, token_files or ())
