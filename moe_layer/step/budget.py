"""Chooses the least recomputation that fits beside whatever a running script holds on its GPU."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from moe_layer.core.precision import compute_dtype
from moe_layer.core.types import PLAIN
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from moe_layer.parallel.placement import local_part, mesh_of
from moe_layer.step.activations import UNUSED, Activations, LayerSizes, reduction_bytes
from moe_layer.step.halves import whole_parameter
from moe_layer.step.recompute import LEVELS, Recompute, sparing_most

_MARGIN = 2**30  # for kernels and communicators that are loaded later


class Budget:
    """The room that a pass has once the gradients and the optimizer's state exist, and what the layers need of it."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        hidden: Tensor,
        *,
        compiled: bool,
        optimizer: torch.optim.Optimizer | None,
    ) -> None:
        self._activations = _activations(blocks, hidden, compiled)
        self._reduction = reduction_bytes(_reduced_outside(model, blocks), self._activations.itemsize)
        self._room = _usable_bytes(hidden.device) - _yet_to_allocate(model, optimizer, hidden.device)

    def least_recompute(self, tokens: int, other_bytes: int, *, by_layer: bool, graphed: bool) -> Recompute:
        """`other_bytes` is what the pass needs outside the layers, mostly for its loss, before their backward.

        Where layers may be `graphed`, a level that leaves room for that comes first: the host is slower than one level.
        """

        def need(recompute: Recompute) -> float:
            kept = self._kept(recompute, tokens)
            passing = max(kept + max(self._activations.in_backward(recompute, tokens), other_bytes), self._reduction)
            return (1 + UNUSED) * passing + self._activations.holes(tokens)

        fitting = [each for each in map(Recompute, LEVELS) if need(each) <= self._room] or [Recompute(LEVELS[-1])]
        whole = next((each for each in fitting if graphed and self.fits_graphs(each, tokens, other_bytes)), fitting[0])
        if not by_layer:
            return whole
        # Unlike train.py, a script cannot start again with a smaller plan, so half of what is spare stays free.
        limit = (self._room + need(whole)) / 2
        return sparing_most(whole.level, len(self._activations.layers), lambda each: need(each) <= limit)

    def fits_graphs(self, recompute: Recompute, tokens: int, other_bytes: int, *, share: float = 1.0) -> bool:
        """Whether the layers' graphs need at most that share of the room. Nothing else can borrow their memory."""
        passing = self._kept(recompute, tokens) + self._activations.in_backward(recompute, tokens)
        return (1 + UNUSED) * passing <= share * (self._room - max(other_bytes, self._reduction))

    def _kept(self, recompute: Recompute, tokens: int) -> float:
        return self._activations.kept(recompute, tokens) + self._activations.fp8_weights(recompute)


def _usable_bytes(device: torch.device) -> int:
    """What could be allocated now, counting what the allocator and CUDA graphs could give back."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device) - _MARGIN, allowed) - torch.cuda.memory_allocated(device)


def _reduced_outside(model: nn.Module, blocks: Sequence[nn.Module]) -> int:
    """The parameters outside the blocks whose gradients FSDP2 reduces."""
    if not any(isinstance(block, FSDPModule) for block in blocks):
        return 0
    inner = {parameter for block in blocks for parameter in block.parameters()}
    return sum(each.numel() for each in model.parameters() if each.requires_grad and each not in inner)


def _activations(blocks: Sequence[nn.Module], hidden: Tensor, compiled: bool) -> Activations:
    experts = next(experts for block in blocks for _, experts in routed_experts(block))
    mesh = mesh_of(experts)
    return Activations(
        [LayerSizes.of(block) for block in blocks],
        hidden.shape[2:].numel() if hidden.ndim > 2 else hidden.shape[-1],
        compute_dtype(hidden).itemsize,
        compiled,
        ep=1 if mesh is None else mesh["ep"].size(),
        fixed_dispatch=isinstance(experts.dispatcher, FixedDispatcher),
        frozen=not experts.down_proj.requires_grad,
        lora_rank=0 if experts.lora is None else experts.lora.rank,
        packed=None if experts.weight_format == PLAIN else experts.weight_format,
        gathers_experts=isinstance(experts, FSDPModule),
    )


def _yet_to_allocate(model: nn.Module, optimizer: torch.optim.Optimizer | None, device: torch.device) -> int:
    """Missing gradients, and two moments for each weight that trains unless the optimizer has its state already."""
    parameters = list(map(whole_parameter, model.parameters()))
    sharded = next((each for each in parameters if each.requires_grad and isinstance(each, DTensor)), None)
    held = trained = missing = 0
    for parameter in parameters:
        size = local_part(parameter)[0].nbytes if parameter.device == device else 0
        if sharded is not None and parameter.requires_grad and not isinstance(parameter, DTensor):
            held += size  # FSDP2 has gathered it, and only its shard has a gradient and state
            size = parameter.numel() * sharded.itemsize // dist.get_world_size()
        has_grad = parameter.requires_grad and parameter.is_leaf and parameter.grad is not None
        held += size * (1 + has_grad)
        trained += size * parameter.requires_grad
        missing += size * (parameter.requires_grad and not has_grad)
    inner: Any = getattr(optimizer, "optimizer", optimizer)  # accelerate wraps it
    if hasattr(inner, "bytes_to_allocate"):  # as those of moe_layer.optim have
        return missing + inner.bytes_to_allocate()
    if optimizer is not None:
        return missing + (0 if optimizer.state else 2 * trained)
    # Whatever is allocated beside the model is taken for the optimizer's.
    return missing + max(2 * trained - (torch.cuda.memory_allocated(device) - held), 0)
