"""The experts' forward and backward, as six products. With s the routing weight and x̃, dỹ the gathered rows:

    up       h = x̃·W1ᵀ, a = act(h)          dh       da = dỹ·W2, ds = ⟨da, a⟩, dh = act′(h)·s·da, a′ = s·a
    down     y = combine(a·W2ᵀ, s)          dw_down  dW2 = dỹᵀ·a′
                                            dx       dx = combine(dh·W1)
                                            dw_up    dW1 = dhᵀ·x̃

With pre_mul, a = act(s·h) and nothing after it is weighted. Backward keeps h and the indices, and no [T·K, H]
tensor; that idea is from the SonicMoE paper (arXiv 2512.14080).
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.kernels.gemm import Extras, Gemm, scale_parts
from moe_layer.kernels.rows import combine, group_sums, pair_dots
from moe_layer.kernels.schedule import Groups
from moe_layer.kernels.spec import Activation, ExpertWeights, Permutation

Run = Callable[[Gemm], None]


class Block(NamedTuple):
    """One call's inputs. All but the two weight matrices are contiguous."""

    x: Tensor
    experts: ExpertWeights
    weights: Tensor
    permutation: Permutation
    activation: Activation
    pre_mul: bool


class Wanted(NamedTuple):
    """Which gradients to compute."""

    x: bool
    up: bool
    down: bool
    up_bias: bool
    down_bias: bool
    weights: bool


def forward(block: Block, keep_hidden: bool, run: Run) -> tuple[Tensor, Tensor | None]:
    x, experts, weights, (offsets, pair_of_row, _), activation, pre_mul = block
    R, K = pair_of_row.shape[0], weights.shape[1]
    groups = Groups(offsets, R)
    hidden = x.new_empty(R, experts.up.shape[1]) if keep_hidden else None
    a = x.new_empty(R, experts.down.shape[2])
    extras = Extras(gather=pair_of_row, bias=experts.up_bias)
    if pre_mul:
        extras = extras._replace(pair_of_row=pair_of_row, scale=weights)
    run(Gemm("up", "activate", groups, x, experts.up, a, extras, K, hidden, activation, pre_mul))
    down = Gemm("down", "linear", groups, a, experts.down, None, Extras(bias=experts.down_bias))
    return _to_tokens(down, block, None if pre_mul else weights, run), hidden


def backward(
    block: Block, hidden: Tensor, dy: Tensor, expert_ids: Tensor | None, wanted: Wanted, run: Run
) -> list[Tensor | None]:
    """The gradients in the order of `Wanted`. Each buffer is freed before the next large one is made."""
    x, experts, weights, (offsets, pair_of_row, row_of_pair), activation, pre_mul = block
    R, K, I = pair_of_row.shape[0], weights.shape[1], experts.down.shape[2]
    groups, gathered = Groups(offsets, R), Extras(gather=pair_of_row)
    grads: dict[str, Tensor] = {}

    dh = torch.empty_like(hidden) if wanted.x or wanted.up or wanted.up_bias else None
    a = x.new_empty(R, I) if wanted.down else None
    if dh is not None or a is not None or wanted.weights:
        parts = weights.new_zeros(*weights.shape, scale_parts(I)) if wanted.weights else None
        extras = Extras(pair_of_row, None, experts.up_bias, pair_of_row, weights, hidden, parts)
        run(Gemm("dh", "activation_grad", groups, dy, experts.down.mT, a, extras, K, dh, activation, pre_mul))
        if parts is not None:
            grads["weights"] = parts.sum(-1)
            if experts.down_bias is not None and expert_ids is not None and not pre_mul:
                grads["weights"] += pair_dots(dy, experts.down_bias, torch.where(row_of_pair >= 0, expert_ids, -1))
    if wanted.down_bias:
        grads["down_bias"] = group_sums(dy, offsets, pair_of_row, K, None if pre_mul else weights)
    if a is not None:
        grads["down"] = empty_gradient(experts.down)
        run(Gemm("dw_down", "weight_grad", groups, dy, a, grads["down"], gathered, K))
        del a

    if dh is not None:
        if wanted.up_bias:
            grads["up_bias"] = group_sums(dh, offsets)
        if pre_mul and experts.up_bias is not None:
            dh *= weights.flatten()[pair_of_row, None]
        if wanted.x:
            grads["x"] = _to_tokens(Gemm("dx", "linear", groups, dh, experts.up.mT, None), block, None, run)
        if wanted.up:
            grads["up"] = empty_gradient(experts.up)
            run(Gemm("dw_up", "weight_grad", groups, x, dh, grads["up"].mT, gathered, K))
    return [grads.get(name) for name in Wanted._fields]


def empty_gradient(weight: Tensor) -> Tensor:
    """Dense, and transposed if `weight` is, so that autograd can take it without a copy."""
    return weight.new_empty(weight.mT.shape).mT if weight.stride(1) == 1 else weight.new_empty(weight.shape)


def _to_tokens(gemm: Gemm, block: Block, weights: Tensor | None, run: Run) -> Tensor:
    """Runs a product whose rows are then summed by token."""
    _, pair_of_row, row_of_pair = block.permutation
    R, (T, K) = pair_of_row.shape[0], row_of_pair.shape
    if K == 1 and R == T:  # nothing to sum, and no pair without room: write straight to the token's row
        out = torch.zeros_like(block.x)
        extras = gemm.extras._replace(scatter=pair_of_row, pair_of_row=pair_of_row, scale=weights)
        run(gemm._replace(out=out, extras=extras))
        return out
    rows = block.x.new_empty(R, block.x.shape[1])
    run(gemm._replace(out=rows))
    return combine(rows, row_of_pair, weights)
