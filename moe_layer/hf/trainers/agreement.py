"""What a `Trainer` must have in common with the checkpoint that it resumes."""

import json
from collections.abc import Collection, Sized
from pathlib import Path
from typing import Any

from moe_layer.hf.weights.native import layer_options
from moe_layer.lora.updates import find_updates

# The arguments that `Trainer` would take from the checkpoint in silence, with their keys in the optimizer's groups.
OF_THE_OPTIMIZER = {"learning_rate": "initial_lr", "weight_decay": "weight_decay", "adam_epsilon": "eps"}
OF_THE_OPTIMIZER |= {"adam_beta1": "betas", "adam_beta2": "betas"}
_ARGUMENTS = (*OF_THE_OPTIMIZER, "optim", "max_grad_norm", "lr_scheduler_type", "warmup_steps", "seed", "data_seed")


def fixed_settings(trainer: Any) -> dict[str, Any]:
    """As JSON values, by the names that a message and `moe_allow_changes` use."""
    args, model, rows = trainer.args, trainer.model, trainer.train_dataset
    fixed = {name: getattr(args, name, None) for name in _ARGUMENTS}
    fixed["batch_size"] = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
    if args.auto_find_batch_size:  # which goes on with the checkpoint's
        del fixed["batch_size"]
    fixed["train_dataset"] = f"{len(rows)} rows" if isinstance(rows, Sized) else None
    if hasattr(model, "config") and hasattr(model.config, "get_text_config"):
        fixed["rope_parameters"] = getattr(model.config.get_text_config(), "rope_parameters", None)
    layers = list(layer_options(model).values())
    for option in layers[0]:
        values = [layer[option] for layer in layers]
        fixed[option] = values[0] if len(set(values)) == 1 else values
    fixed["lora_scale"] = sorted({update.scale for update in find_updates(model).values()})
    return json.loads(json.dumps(fixed, default=str))


def require_agreement(checkpoint: Path, saved: dict[str, Any], given: dict[str, Any], allowed: Collection[str]) -> None:
    """A setting that only one of the two knows is not compared."""
    differing = [key for key in given if key in saved and saved[key] != given[key] and key not in allowed]
    if differing:
        changes = "; ".join(f"{key} was {saved[key]} and is {given[key]}" for key in differing)
        raise ValueError(
            f"the settings contradict the checkpoint {checkpoint}: {changes}. To go on with the new ones, set "
            f"trainer.moe_allow_changes = {[*allowed, *differing]}"
        )
