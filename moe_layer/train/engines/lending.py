"""What leaves the GPU with the optimizer's state: all but 16 bits of each expert's weights, or of its adapters."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.nn.experts import routed_experts
from moe_layer.optim.loans import scales_exactly
from moe_layer.optim.optimizer import RuleOptimizer
from moe_layer.optim.pinned import move_to_host_
from moe_layer.step.halves import LEAST_MICRO_BATCHES, can_be_halved, stand_in_for, standing_in
from moe_layer.train.engines.optimizers import require_host_memory


class LentExperts:
    """The passes multiply the same bf16 numbers as they would without this, so no result changes."""

    def __init__(self, model: nn.Module, optimizer: RuleOptimizer, micro_batches: int) -> None:
        self._stacks = [experts for _, experts in routed_experts(model)]
        is_halved: dict[Tensor, bool] = {}
        for experts in self._stacks:
            matrices = [getattr(experts, name) for name in experts.matrix_names] if can_be_halved(experts) else []
            is_halved |= dict.fromkeys(matrices, micro_batches >= LEAST_MICRO_BATCHES)
            is_halved |= dict.fromkeys(_factors_to_lend(experts), False)
        self._loans = [optimizer.borrow(parameter, is_halved=halved) for parameter, halved in is_halved.items()]
        require_host_memory(optimizer.host_bytes())
        for loan in self._loans:
            loan.take_host_memory()
        self._stand_ins = {loan.parameter: stand_in_for(loan.parameter, loan.rounded) for loan in self._loans}

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Surrounds a step's passes. The optimizer's step must follow."""
        for loan in self._loans:
            loan.begin()
        with ExitStack() as stack:
            for experts in self._stacks:
                stack.enter_context(standing_in(experts, self._stand_ins))
            yield


def move_frozen_embedding_to_host(model: Any) -> None:
    """A pass reads only its own tokens' rows. FSDP2 gathers all of one that it manages, so that one stays."""
    weight = model.get_input_embeddings().weight
    is_only_looked_up = weight is not model.get_output_embeddings().weight
    if type(weight) is nn.Parameter and weight.is_cuda and not weight.requires_grad and is_only_looked_up:
        move_to_host_(weight)


def _factors_to_lend(experts: Any) -> list[Tensor]:
    """A bf16 stand-in would round a factor and its gradient before they are scaled, and not after."""
    lora, placement = experts.lora, experts.placement
    if lora is None or placement.dtype != torch.bfloat16:  # which is None where FSDP2 gathers the experts
        return []
    if not (scales_exactly(lora.alpha / lora.rank) and scales_exactly(placement.grad_scale)):
        return []
    return [factor for factor in lora.parameters() if factor.requires_grad and factor.dtype == torch.float32]
