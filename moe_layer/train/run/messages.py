"""What a job says about where it starts, and about a run that has nothing left to do."""

import math
from pathlib import Path

from moe_layer.train.data import Data
from moe_layer.train.run.request import Start
from moe_layer.train.schedule import learning_rate
from moe_layer.train.settings.config import Config
from moe_layer.train.settings.values import as_arguments


def starting(start: Start, config: Config, weights_from: Path | None) -> list[str]:
    """`weights_from` is the checkpoint that the job loads, if it loads one."""
    saved, steps = start.saved, config.train.steps
    if saved is None and weights_from is not None:
        return [
            f"Only the weights come from {weights_from}. To take its settings, its optimizer and its place in the data "
            f"too, replace model by {as_arguments({'run.branch_from': weights_from})}",
            f"Writing to {start.folder}",
        ]
    if saved is None:
        return [f"Writing to {start.folder}"]
    if not start.branches:
        return [f"Resuming from {saved.checkpoint}"]
    before = learning_rate(saved.config.optimizer, saved.step, saved.config.train.steps)
    first, last = (learning_rate(config.optimizer, step, steps) for step in (saved.step + 1, steps))
    return [
        f"Branching from {saved.checkpoint}, whose learning rate was {before:.3g}. It goes on at {first:.3g}, and ends "
        f"at {last:.3g} in step {steps:,}",
        f"Writing to {start.folder}",
    ]


def nothing_left(start: Start, config: Config, data: Data) -> str:
    assert start.saved is not None
    step = start.saved.step
    if config.train.epochs is None:
        longer: dict[str, object] = {"train.steps": 2 * step}
    else:
        longer = {"train.epochs": math.floor(max(data.epochs(step), config.train.epochs)) + 1}
    if start.branches:
        return (
            f"{start.saved.checkpoint} is already at step {step}, and a branch counts on from its trunk's steps. To "
            f"train for longer, add for example {as_arguments(longer)}"
        )
    return f"{start.folder} is already at step {step}. To train for longer, add for example " + as_arguments(
        {"run.dir": start.folder} | longer
    )
