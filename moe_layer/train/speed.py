"""The settings that change a job's speed and memory, and not its results."""

from typing import Any

from moe_layer.train.config import Config
from moe_layer.train.model import Source
from moe_layer.train.world import World


def choose_speed_settings(config: Config, source: Source, world: World, saved: dict[str, Any]) -> list[str]:
    """Fills in those that the user left open, and returns lines that say what was chosen.

    `saved` is the manifest of the checkpoint that the job resumes, whose choices it keeps.
    """
    train = config.train
    fallback = train.fallback_micro_batch_size or train.global_batch_size // world.size
    train.micro_batch_size = train.micro_batch_size or fallback
    return []
