"""Ends the balancing step under transformers' `Trainer`."""

from typing import Any

from transformers import TrainerCallback, trainer

from moe_layer.balance import update_balance
from moe_layer.hf.blocks import SwappedBlock


class BalanceCallback(TrainerCallback):
    """Calls `update_balance` after each optimizer step of a swapped model, and leaves other models alone."""

    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if any(isinstance(module, SwappedBlock) for module in model.modules()):
            update_balance(model)


def install() -> None:
    """Gives the callback to every `Trainer` that is built from now on."""
    if BalanceCallback not in trainer.DEFAULT_CALLBACKS:
        trainer.DEFAULT_CALLBACKS.append(BalanceCallback)
