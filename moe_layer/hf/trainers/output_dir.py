"""What is asked of `Trainer`'s `output_dir` before the first step."""

import os
import uuid
from pathlib import Path

from torch import nn
from transformers import PreTrainedModel, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from moe_layer.hf.weights.origin import origin_of
from moe_layer.lora.peft_layers import unwrapped
from moe_layer.lora.updates import find_updates
from moe_layer.parallel.ranks import failing_together, from_every_rank, rank


def require_shared(folder: Path) -> None:
    """Raises unless every rank sees `folder`, so that the job fails now and not at its first checkpoint."""
    probe = folder / f".probe-{from_every_rank(uuid.uuid4().hex)[0]}"
    with failing_together():
        if rank() == 0:
            folder.mkdir(parents=True, exist_ok=True)
            probe.touch()
    seen = from_every_rank(folder.is_dir() and probe.name in os.listdir(folder))  # listing refreshes a network cache
    if rank() == 0:
        probe.unlink()
    if not all(seen):
        raise ValueError(
            f"rank {seen.index(False)} does not see what rank 0 writes to {folder}: the checkpoints of a sharded model "
            "need an output_dir that all nodes share"
        )


def require_a_lasting_base(model: nn.Module, args: TrainingArguments) -> None:
    base, limit = base_among_checkpoints(model, args), args.save_total_limit
    if base is not None and limit and args.save_strategy != "no" and find_updates(model):
        raise ValueError(
            f"save_total_limit={limit} would delete {base}, which is the base of the adapters: choose another "
            "output_dir"
        )


def base_among_checkpoints(model: nn.Module, args: TrainingArguments) -> Path | None:
    """The folder that the model was loaded from, if `Trainer` will take that for a checkpoint of this run."""
    inner = unwrapped(model)
    if not isinstance(inner, PreTrainedModel) or (origin := origin_of(inner)) is None:
        return None
    base = Path(origin.name)
    is_in_the_run = base.parent.resolve() == Path(args.output_dir).resolve()
    return base if is_in_the_run and base.name.startswith(PREFIX_CHECKPOINT_DIR) else None
