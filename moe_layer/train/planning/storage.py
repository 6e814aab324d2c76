"""What a job needs beside its GPUs: host memory and disk."""

from typing import NamedTuple

from moe_layer.train.models.source import Pretrained, Source, Upcycled
from moe_layer.train.planning.memory import frozen_expert_bytes
from moe_layer.train.planning.setup import Setup, setup_of
from moe_layer.train.settings.config import Config


class Storage(NamedTuple):
    """Only what grows with the model. A process needs a few GiB more for Python, torch and the compiler."""

    checkpoint_bytes: int  # one checkpoint, of all ranks
    disk_bytes: int  # the most that a new run's folder ever holds
    host_bytes: int  # the most that one rank holds


def plan_storage(config: Config, source: Source, ranks: int) -> Storage:
    setup = setup_of(config, source, ranks)
    checkpoint = _checkpoint_bytes(setup)
    disk = checkpoint * config.checkpoint.most_on_disk(1, config.train.steps)
    host = max(host_bytes_in_training(setup, saves=config.checkpoint.saves), _loading(setup, source))
    return Storage(checkpoint, int(disk + _own_base(setup, source)), int(host))


def host_bytes_in_training(setup: Setup, *, saves: bool) -> float:
    """Of one rank: the state that lives there, and the copy that a save makes."""
    offloaded = 0
    if setup.offloads:  # DeepSpeed's masters and gradients go with the moments
        offloaded = setup.host_bytes + setup.embedding_on_host + (0 if setup.zero_stage is None else 8 * setup.trained)
    return (offloaded + saves * _checkpoint_bytes(setup)) / setup.ranks


def _checkpoint_bytes(setup: Setup) -> int:
    """DeepSpeed's checkpoints hold the weights, and their fp32 masters too."""
    stored = setup.trained + (0 if setup.lora_rank else setup.model.frozen_dense + setup.model.frozen_experts)
    return stored * (4 + (setup.itemsize if setup.zero_stage else 0)) + setup.state_bytes


def _loading(setup: Setup, source: Source) -> float:
    """Under FSDP2 a trained MoE goes from its files to the GPUs in small pieces."""
    model, size = setup.model, setup.itemsize if setup.lora_rank else 4
    total = 0.0
    if isinstance(source, Upcycled):
        total += 4 * (model.dense + model.experts * source.options["slices"] / model.moes[0].num_experts)
    if setup.zero_stage is not None and (isinstance(source, Pretrained | Upcycled) or setup.lora_rank):
        total += size * (model.dense + model.experts)
    return total


def _own_base(setup: Setup, source: Source) -> float:
    """Frozen weights that are in no files yet are written to the run's folder."""
    if not setup.lora_rank or isinstance(source, Pretrained) or source.checkpoint is not None:
        return 0
    return 4 * setup.model.dense + (frozen_expert_bytes(setup) if setup.packed else 4 * setup.model.experts)
