"""Lets the weight-gradient GEMMs add straight into the experts' fp32 gradients."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from moe_layer.core.backends import resolve_shared_backend
from moe_layer.core.types import GradDestination
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.parallel.placement import DTensorPlacement, local_tensor


@contextmanager
def accumulating_in_place(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Within the block, backward adds by itself to the `.grad`s of the parameters that this yields.

    No 16-bit copy of such a weight or of its gradient lasts. Autograd does not see those gradients, so hooks do not
    fire for them, and `autograd.grad` cannot return them.
    """
    stacks = [experts for _, experts in routed_experts(model) if adds_in_place(experts)]
    parameters: list[nn.Parameter] = []
    for experts in stacks:
        matrices = {name: getattr(experts, name) for name in experts.matrix_names}
        parameters += matrices.values()
        experts.masters = {
            name: (local_tensor(matrix).detach(), gradient_destination(experts, matrix))
            for name, matrix in matrices.items()
        }
    try:
        yield parameters
    finally:
        for experts in stacks:
            experts.masters = None


def adds_in_place(experts: Experts) -> bool:
    """The kernels run them, they train in fp32, and no engine gathers them or reduces their gradients."""
    matrices = [getattr(experts, name) for name in experts.matrix_names]
    mesh, placement = getattr(matrices[0], "device_mesh", None), experts.placement
    if mesh is None or not isinstance(placement, DTensorPlacement) or mesh.mesh_dim_names != ("ep",):
        return False
    if not all(matrix.requires_grad and matrix.dtype == torch.float32 for matrix in matrices):
        return False
    dtype = placement.dtype or torch.float32  # or whatever autocast will make of that
    return resolve_shared_backend(experts.config.backend, matrices[0].device, dtype) != "torch"


def gradient_destination(experts: Experts, matrix: Tensor) -> GradDestination:
    assert isinstance(experts.placement, DTensorPlacement)
    if matrix.grad is None:
        matrix.grad = torch.zeros_like(matrix)
    return GradDestination(local_tensor(matrix.grad).detach(), experts.placement.grad_scale)
