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

from moe_layer.train.data import Batch, load_tokenizer
from moe_layer.train.data.batch import collate
from moe_layer.train.launch.world import World
from moe_layer.train.loop import Batches
from moe_layer.train.models.lora import Adapted, experts_format, plan_lora
from moe_layer.train.models.source import FromConfig, Source, check_expert_count, new_model
from moe_layer.train.settings.config import Config, TrainConfig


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
    if config.parallel.cp > 1:
        raise ValueError("bench job does not model the exchanges of context parallelism: leave out parallel.cp")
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

    def __init__(self, train: TrainConfig, world: World, vocabulary: int, mean_tokens: int) -> None:
        self._train, self._world, self._vocabulary = train, world, vocabulary
        self._chance = 1 / mean_tokens if mean_tokens else 0

    def batch(self, step: int) -> Batch:
        train, ranks = self._train, self._world.size
        rows = np.arange(train.global_batch_size).reshape(ranks, -1)[self._world.rank] + step * train.global_batch_size
        collated = functools.partial(collate, self, seq_len=train.seq_len, pad_id=0)  # type: ignore[arg-type]
        micro_batches = [collated(indices) for indices in rows.reshape(-1, train.micro_batch_size or 1)]
        tokens, targets = (sum(getattr(micro, name) for micro in micro_batches) for name in ("tokens", "targets"))
        return Batch(micro_batches, ranks * tokens, ranks * targets)

    def pieces(self, index: int) -> list[tuple[np.ndarray, np.ndarray]]:
        random, length = np.random.default_rng(index), self._train.seq_len
        starts = 1 + np.flatnonzero(random.random(length - 1) < self._chance)
        return [(tokens, tokens[1:]) for tokens in np.split(random.integers(self._vocabulary, size=length), starts)]
