"""`AdamW`."""

import torch.distributed as dist
from torch import nn

from moe_layer.optim.groups import Overrides, parameter_groups
from moe_layer.optim.optimizer import RuleOptimizer, require_module


class AdamW(RuleOptimizer):
    """AdamW for all the parameters of `model` that train. Build it after `parallelize` and `add_lora`.

    `step()` measures the gradients' norm over all ranks and clips as it updates. A step whose norm is not finite
    changes nothing. A 16-bit weight trains as an fp32 one would, because the state holds the rest of its value.

    Args:
        max_grad_norm: None does not clip.
        precision: "lean" holds both moments in 2 bytes, and "fp32" in 8.
        offload: keeps the state in host memory. The results are the same.
        weight_decay: for matrices. Norms, biases, embeddings and routers do not decay.
        groups: settings for the parameters that a pattern matches, as in {"routers": {"lr": 1e-5}}.
        stages: joins the ranks of a pipelined model, so that the norm is the whole model's.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 3e-4,
        max_grad_norm: float | None = 1.0,
        precision: str = "fp32",
        offload: bool = False,
        *,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        groups: Overrides | None = None,
        stages: "dist.ProcessGroup | None" = None,
    ) -> None:
        require_module(model)
        defaults = {"rule": "adamw", "lr": lr, "max_grad_norm": max_grad_norm, "precision": precision}
        defaults |= {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(model, parameter_groups(model, weight_decay, groups), defaults, offload=offload, stages=stages)
