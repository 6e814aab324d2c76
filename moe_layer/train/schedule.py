"""The learning rate of each step."""

import math

from moe_layer.train.settings.config import OptimizerConfig


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """A function of the step (from 1) alone, so a checkpoint's step is all the state that the schedule has."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    end = config.schedule_steps or steps
    start = config.warmup_steps
    if config.schedule == "wsd":
        start = max(start, end - round(config.decay_fraction * end))
    if config.schedule == "constant" or step <= start:
        return config.lr
    progress = min((step - start) / max(end - start, 1), 1.0)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if config.schedule == "cosine" else 1 - progress
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * remaining)
