"""Muon's three parts: Nesterov's momentum, the nearest orthogonal matrix, and the update of the weight.

Each takes the gradient's scale as a tensor, and changes nothing if that is NaN, so the host never waits.
"""

import torch
from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.core.precision import accumulation_dtype
from moe_layer.core.remainders import join_remainder, split_remainder_

# The odd quintics of Polar Express (Amsel et al., arXiv 2505.16932). Together they take [0.001, 1] to 1.
_QUINTICS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
    (1.875, -1.25, 0.375),
)
_MARGIN = 1.01  # each but the last divides its input by this, or a value that rounding has raised could diverge


def nesterov_(
    momentum: Tensor, grad: Tensor, grad_scale: Tensor, beta: float, dtype: torch.dtype, backend: str = "auto"
) -> Tensor:
    """Moves `momentum` towards the scaled gradient, and returns the direction of the step in `dtype`."""
    wide = accumulation_dtype(grad.dtype)
    if resolve_backend(backend, grad.device, wide) != "torch":
        from moe_layer.kernels import muon  # imports Triton

        return muon.nesterov_(momentum, grad.contiguous(), grad_scale, beta, dtype)
    skipped, grad = grad_scale.isnan(), grad.to(wide) * grad_scale
    moved = grad.lerp(momentum.to(wide), beta)
    momentum.copy_(torch.where(skipped, momentum, moved))
    return torch.where(skipped, 0, grad.lerp(moved, beta)).to(dtype).contiguous()


def orthogonalize(matrices: Tensor, eps: float) -> Tensor:
    """U·Vᵀ of each matrix U·S·Vᵀ in [N, rows, columns], in its dtype. One whose norm is far below `eps` gives zero."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices  # so that the Gram matrix is the smaller one
    norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True, dtype=accumulation_dtype(x.dtype))
    x = x / (_MARGIN * norms + eps).to(x.dtype)
    with torch.autocast(x.device.type, enabled=False):
        for number, (a, b, c) in enumerate(_QUINTICS, 1):
            margin = 1 if number == len(_QUINTICS) else _MARGIN
            gram = x @ x.mT
            polynomial = torch.baddbmm(gram, gram, gram, beta=b / margin**3, alpha=c / margin**5)
            x = torch.baddbmm(x, polynomial, x, beta=a / margin)
    return x.mT if is_tall else x


def descend_(
    weight: Tensor,
    remainder: Tensor | None,
    direction: Tensor,
    grad_scale: Tensor,
    *,
    kept: float,
    rate: float,
    backend: str = "auto",
) -> None:
    """The weight becomes `kept` times itself, less `rate` times `direction`."""
    if resolve_backend(backend, weight.device, accumulation_dtype(weight.dtype)) != "torch" and weight.is_contiguous():
        from moe_layer.kernels import muon

        muon.descend_(weight, remainder, direction, grad_scale, kept, rate)
        return
    value = weight if remainder is None else join_remainder(weight, remainder)
    value = torch.where(grad_scale.isnan(), value, kept * value - rate * direction.to(value.dtype))
    if remainder is None:
        weight.copy_(value)
    else:
        split_remainder_(value, weight, remainder)
