"""AdamW's groups, and the learning rate of each step."""

import math

import torch
from torch import Tensor, nn

from moe_layer.nn.layer import moe_layers
from moe_layer.train.config import OptimizerConfig


def adamw(groups: list[dict], config: OptimizerConfig) -> torch.optim.AdamW:
    return torch.optim.AdamW(groups, lr=config.lr, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict]:
    """Matrices decay. Norms, biases (the experts' are 2-D), embeddings and routers do not.

    A fused kernel takes tensors of one mesh, so experts that are sharded apart from the rest get groups of their own.
    """
    exempt = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    exempt |= {layer.router.weight for _, layer in moe_layers(model)}
    groups: dict[tuple, list[Tensor]] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and parameter not in exempt and not name.endswith("bias")
            groups.setdefault((decays, getattr(parameter, "device_mesh", None)), []).append(parameter)
    return [
        {"name": f"group_{number}", "params": parameters, "weight_decay": weight_decay if decays else 0.0}
        for number, ((decays, _), parameters) in enumerate(groups.items())
    ]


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
