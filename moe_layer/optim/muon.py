"""`Muon`."""

import torch.distributed as dist
from torch import nn

from moe_layer.optim.groups import Overrides, parameter_groups
from moe_layer.optim.optimizer import RuleOptimizer, require_module


class Muon(RuleOptimizer):
    """Muon for the experts and the dense matrices of `model`, and AdamW for the rest. It takes `AdamW`'s arguments.

    Each expert's gate, up and down matrices, and each head of the queries, keys and values, are orthogonalised alone.
    An update is scaled to the size of AdamW's, so the same learning rate and weight decay suit both. Routers,
    embeddings, the head, norms, biases and gates stay on AdamW, with `betas`.

    Args:
        precision: "lean" holds the momentum in bf16, and AdamW's moments in 2 bytes.
        momentum: Nesterov's.
        orthogonalize_in: "bf16" or "fp32". None is bf16 on a GPU.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 3e-4,
        max_grad_norm: float | None = 1.0,
        precision: str = "fp32",
        offload: bool = False,
        *,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        groups: Overrides | None = None,
        orthogonalize_in: str | None = None,
        stages: "dist.ProcessGroup | None" = None,
    ) -> None:
        require_module(model)
        defaults = {"rule": "muon", "lr": lr, "max_grad_norm": max_grad_norm, "precision": precision}
        defaults |= {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        defaults |= {"momentum": momentum, "orthogonalize_in": orthogonalize_in}
        param_groups = parameter_groups(model, weight_decay, groups, rule_of_matrices="muon")
        super().__init__(model, param_groups, defaults, offload=offload, stages=stages)
