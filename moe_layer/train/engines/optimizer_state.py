"""What both engines do to an optimizer between its steps."""

import torch
from torch import Tensor, nn


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr


def adam_state(optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, dict[str, Tensor]]:
    """Makes what torch's AdamW would make at its first step, so that there is something to load into."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    for parameter in parameters:
        if not optimizer.state[parameter]:
            moments = {key: torch.zeros_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
            optimizer.state[parameter].update(moments, step=torch.zeros((), device=parameter.device))
    return {parameter: optimizer.state[parameter] for parameter in parameters}
