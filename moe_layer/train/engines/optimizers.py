"""The optimizer that a job's settings describe."""

import torch
from torch import nn

from moe_layer.optim import AdamW
from moe_layer.optim.optimizer import RuleOptimizer
from moe_layer.train.settings.config import Config


def build_optimizer(model: nn.Module, config: Config) -> RuleOptimizer:
    settings = config.optimizer
    optimizer = AdamW(
        model,
        lr=settings.lr,
        max_grad_norm=settings.max_grad_norm,
        precision=settings.precision,
        betas=(settings.betas[0], settings.betas[1]),
        eps=settings.eps,
        weight_decay=settings.weight_decay,
    )
    optimizer.named_state()  # makes the state now, so that a job that has no room for it fails at once
    return optimizer


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr
