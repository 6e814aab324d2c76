"""Ends the balancing step under transformers' `Trainer`."""

from typing import Any

from transformers import TrainerCallback

from moe_layer.nn.balance import update_balance
from moe_layer.nn.experts import routed_experts


class BalanceCallback(TrainerCallback):
    """Calls `update_balance` after each optimizer step of a swapped model, and leaves other models alone."""

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if args.n_gpu > 1 and _is_swapped(model):
            raise ValueError(
                f"Trainer would spread this swapped model over {args.n_gpu} GPUs with DataParallel, whose threads "
                "share the routers' statistics: start the script with torchrun, or make only one GPU visible"
            )

    def on_optimizer_step(self, args: Any, state: Any, control: Any, model: Any = None, **kwargs: Any) -> None:
        if _is_swapped(model):
            update_balance(model)


def _is_swapped(model: Any) -> bool:
    return any(routed_experts(model))
