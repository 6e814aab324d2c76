"""Rank 0 of a training job whose other ranks do not exist, with random weights and documents."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore  # registers the backend that sends nothing

from moe_layer.step.halves import LEAST_MICRO_BATCHES
from moe_layer.train.data import Batch, load_tokenizer
from moe_layer.train.data.batch import collate
from moe_layer.train.launch.world import World
from moe_layer.train.loop import Batches
from moe_layer.train.models.lora import Adapted, experts_format, plan_lora
from moe_layer.train.models.source import FromConfig, Source, check_expert_count, new_model
from moe_layer.train.settings.config import Config

_WARM_UP_DOCUMENT_TOKENS = 700


@contextmanager
def lone_world(ranks: int, device: torch.device) -> Iterator[World]:
    timeout = timedelta(minutes=10)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks, timeout=timeout)
    try:
        assert dist.group.WORLD is not None
        yield World(0, ranks, device, timeout, dist.group.WORLD)
    finally:
        dist.destroy_process_group()


def random_model(config: Config) -> tuple[Source, Source]:
    """The job's model as the planner sees it, and as the engine builds it. No weight is read."""
    named = new_model(config, load_tokenizer(config.data) if config.model.name is None else None)
    check_expert_count(named, config.parallel.ep)
    if config.model.upcycle or config.lora.adapter is not None:
        raise ValueError("bench job reads no weights: describe the model without model.upcycle and lora.adapter")
    plain, lora = FromConfig(named.config, named.moe, config.train.seed), config.lora
    if lora.rank is None:
        plan_lora(named, config, Path(), resuming=False)  # refuses the settings that need adapters
        return plain, plain
    settings = {"rank": lora.rank, "alpha": lora.alpha or lora.rank, "modules": lora.modules, "experts": lora.experts}
    return named, Adapted(plain.config, plain.moe, plain.seed, settings, config, experts_format(config, named))


class RandomDocuments(Batches):
    """Each token ends its document with the same chance. With `mean_tokens` 0, a row is one document."""

    def __init__(self, config: Config, world: World, vocabulary: int, mean_tokens: int) -> None:
        self._train, self._vocabulary, cp = config.train, vocabulary, config.parallel.cp_size
        self._reader, self._readers = world.rank // cp, world.size // cp
        self._chance = 1 / mean_tokens if mean_tokens else 0
        self.short_steps: set[int] = set()  # which compile and capture what the others do, with less work

    def batch(self, step: int) -> Batch:
        train, readers = self._train, self._readers
        rows = np.arange(train.global_batch_size).reshape(readers, -1)[self._reader] + step * train.global_batch_size
        if step in self.short_steps and not train.reduce_once:  # whose graphs serve one number of micro-batches
            rows = rows[: LEAST_MICRO_BATCHES * (train.micro_batch_size or 1)]
        collated = functools.partial(collate, self, seq_len=train.seq_len, pad_id=0)  # type: ignore[arg-type]
        micro_batches = [collated(indices) for indices in rows.reshape(-1, train.micro_batch_size or 1)]
        tokens, targets = (sum(getattr(micro, name) for micro in micro_batches) for name in ("tokens", "targets"))
        return Batch(micro_batches, readers * tokens, readers * targets)

    def pieces(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        random, length = np.random.default_rng(index), self._train.seq_len
        is_short = index // self._train.global_batch_size in self.short_steps
        chance = 1 / _WARM_UP_DOCUMENT_TOKENS if is_short else self._chance
        starts = 1 + np.flatnonzero(random.random(length - 1) < chance)
        return [(tokens, tokens[1:]) for tokens in np.split(random.integers(self._vocabulary, size=length), starts)]
