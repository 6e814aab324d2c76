"""The experts' forward and backward, as six products. With s the routing weight and x̃, dỹ the gathered rows:

    up       h = x̃·W1ᵀ, a = act(h)          dh       da = dỹ·W2, ds = ⟨da, a⟩, dh = act′(h)·s·da, a′ = s·a
    down     y = combine(a·W2ᵀ, s)          dw_down  dW2 = dỹᵀ·a′
                                            dx       dx = combine(dh·W1)
                                            dw_up    dW1 = dhᵀ·x̃

With pre_mul, a = act(s·h) and nothing after it is weighted. Backward keeps h and the indices, and no [T·K, H]
tensor; that idea is from the SonicMoE paper (arXiv 2512.14080). An adapter adds narrow products, and a tail to the
four that run over rows. In FP8 those four take quantised operands, and up quantises its result for down.
"""

from collections.abc import Callable, Set
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.kernels.gemm import Extras, Gemm, Tail, scale_parts
from moe_layer.kernels.quantise import empty_rows, quantise_rows, round_rows
from moe_layer.kernels.rows import combine, group_sums, pair_dots, pair_sums
from moe_layer.kernels.schedule import Groups
from moe_layer.kernels.spec import Activation, ExpertWeights, Fp8, Permutation

Run = Callable[[Gemm], None]
INPUTS = ("x", "weights", *ExpertWeights._fields)


class Block(NamedTuple):
    """One call's inputs. All but the two weight matrices are contiguous."""

    x: Tensor
    experts: ExpertWeights
    weights: Tensor
    permutation: Permutation
    activation: Activation
    pre_mul: bool


def forward(block: Block, keep_hidden: bool, run: Run) -> tuple[Tensor, Tensor | None]:
    x, experts, weights, (offsets, pair_of_row, _), activation, pre_mul = block
    R, K, I = pair_of_row.shape[0], weights.shape[1], experts.down.shape[2]
    groups = Groups(offsets, R)
    hidden = x.new_empty(R, experts.up.shape[1]) if keep_hidden else None
    extras = Extras(gather=pair_of_row, bias=experts.up_bias)
    if pre_mul:
        extras = extras._replace(pair_of_row=pair_of_row, scale=weights)
    up = Gemm("up", "activate", groups, x, experts.up, None, extras, K, hidden, activation, pre_mul)

    def down_from(a: Tensor) -> Gemm:
        return Gemm("down", "linear", groups, a, experts.down, None, Extras(bias=experts.down_bias))

    if experts.in_fp8:
        quantised = empty_rows(x, R, I)
        run(_in_fp8(up, quantise_rows(x), experts, quantised))
        down = _in_fp8(down_from(quantised.values), quantised, experts)
    else:
        a = x.new_empty(R, I)
        run(_adapted(up._replace(out=a), experts.up_a, experts.up_b, run))
        down = _adapted(down_from(a), experts.down_a, experts.down_b, run)
    return _to_tokens(down, block, None if pre_mul else weights, run), hidden


def backward(
    block: Block, hidden: Tensor, dy: Tensor, expert_ids: Tensor | None, wanted: Set[str], run: Run
) -> dict[str, Tensor]:
    """The `wanted` gradients, named as in `INPUTS`. Each buffer is freed before the next large one is made."""
    x, experts, weights, (offsets, pair_of_row, row_of_pair), activation, pre_mul = block
    R, K, I = pair_of_row.shape[0], weights.shape[1], experts.down.shape[2]
    groups, gathered = Groups(offsets, R), Extras(gather=pair_of_row)
    grads: dict[str, Tensor] = {}

    dh = torch.empty_like(hidden) if wanted & {"x", "up", "up_bias", "up_a", "up_b"} else None
    a = x.new_empty(R, I) if wanted & {"down", "down_a", "down_b"} else None
    if wanted - {"down_bias"}:
        parts = weights.new_empty(R, scale_parts(I)) if "weights" in wanted else None
        extras = Extras(pair_of_row, None, experts.up_bias, pair_of_row, weights, hidden, parts)
        back = Gemm("dh", "activation_grad", groups, dy, experts.down.mT, a, extras, K, dh, activation, pre_mul)
        back = _adapted(back, _transpose(experts.down_b), _transpose(experts.down_a), run)
        run(_in_fp8(back, quantise_rows(dy), experts) if experts.in_fp8 else back)
        if parts is not None:
            grads["weights"] = pair_sums(parts, row_of_pair)
            if experts.down_bias is not None and expert_ids is not None and not pre_mul:
                grads["weights"] += pair_dots(dy, experts.down_bias, torch.where(row_of_pair >= 0, expert_ids, -1))
        if a is not None:
            down = Gemm("down", "linear", groups, a, experts.down, None)
            grads |= _weight_grads(down, back, experts, wanted, run)
            del down
        del a, back
    if "down_bias" in wanted:
        grads["down_bias"] = group_sums(dy, offsets, pair_of_row, K, None if pre_mul else weights)

    if dh is not None:
        if "up_bias" in wanted:
            grads["up_bias"] = group_sums(dh, offsets)
        if pre_mul and experts.up_bias is not None:
            dh *= weights.flatten()[pair_of_row, None]
        back = Gemm("dx", "linear", groups, dh, experts.up.mT, None)
        back = _adapted(back, _transpose(experts.up_b), _transpose(experts.up_a), run)
        if "x" in wanted and experts.in_fp8:  # a pass of its own: dh's epilogue has no registers to spare for it
            grads["x"] = _to_tokens(_in_fp8(back, quantise_rows(dh), experts), block, None, run)
        elif "x" in wanted:
            grads["x"] = _to_tokens(back, block, None, run)
        if experts.in_fp8 and "up" in wanted:
            x = round_rows(x)  # what forward multiplied, and all that arrives from another rank
        grads |= _weight_grads(
            Gemm("up", "linear", groups, x, experts.up, None, gathered, K), back, experts, wanted, run
        )
    return grads


def _weight_grads(forth: Gemm, back: Gemm, experts: ExpertWeights, wanted: Set[str], run: Run) -> dict[str, Tensor]:
    """The gradients of one projection's W, A and B, from the rows that its forward and its backward take."""
    name, grads = forth.name, {}

    def outer(of: str, rows: Gemm, other: Tensor) -> None:
        """A gathered operand must be the first, so the gradient is written transposed if that is the input."""
        grads[of] = empty_gradient(getattr(experts, of))
        out = grads[of].mT if rows is forth else grads[of]
        run(Gemm(f"dw_{of}", "weight_grad", rows.groups, rows.a, other, out, Extras(rows.extras.gather), rows.top_k))

    if name in wanted:
        outer(name, *((forth, back.a) if name == "up" else (back, forth.a)))
    if back.tail is not None and f"{name}_a" in wanted:
        outer(f"{name}_a", forth, back.tail.a)
    if f"{name}_b" in wanted:
        outer(f"{name}_b", back, _narrowed(forth, getattr(experts, f"{name}_a"), run))
    return grads


def _adapted(gemm: Gemm, first: Tensor | None, second: Tensor | None, run: Run) -> Gemm:
    """`gemm` as if its weights were W + second · first."""
    if first is None or second is None:
        return gemm
    second = second.contiguous() if gemm.b.stride(2) == 1 else second.mT.contiguous().mT
    return gemm._replace(tail=Tail(_narrowed(gemm, first, run), second))


def _in_fp8(gemm: Gemm, rows: Fp8, experts: ExpertWeights, result: Fp8 | None = None) -> Gemm:
    weights, (values, scales) = experts.fp8(gemm.name), result or (None, None)
    extras = gemm.extras._replace(a_scales=rows.scales, b_scales=weights.scales, quantised_scales=scales)
    return gemm._replace(a=rows.values, b=weights.values, quantised=values, extras=extras)


def _narrowed(gemm: Gemm, matrices: Tensor, run: Run) -> Tensor:
    """The rows that `gemm` takes, times [E, r, depth] matrices."""
    out = gemm.a.new_empty(gemm.groups.rows, matrices.shape[1])
    run(
        Gemm(
            f"{gemm.name}_narrow", "linear", gemm.groups, gemm.a, matrices, out, Extras(gemm.extras.gather), gemm.top_k
        )
    )
    return out


def _transpose(matrices: Tensor | None) -> Tensor | None:
    return None if matrices is None else matrices.mT


def empty_gradient(weight: Tensor) -> Tensor:
    """Dense, and transposed if `weight` is, so that autograd can take it without a copy."""
    _, M, N = weight.shape
    return weight.new_empty_strided(weight.shape, (M * N, 1, M) if weight.stride(1) == 1 else (M * N, N, 1))


def _to_tokens(gemm: Gemm, block: Block, weights: Tensor | None, run: Run) -> Tensor:
    """Runs a product whose rows are then summed by token."""
    _, pair_of_row, row_of_pair = block.permutation
    R, (T, K) = pair_of_row.shape[0], row_of_pair.shape
    if K == 1 and R == T:  # nothing to sum, and no pair without room: write straight to the token's row
        out = block.x.new_zeros(block.x.shape)
        extras = gemm.extras._replace(scatter=pair_of_row, pair_of_row=pair_of_row, scale=weights)
        run(gemm._replace(out=out, extras=extras))
        return out
    rows = block.x.new_empty(R, block.x.shape[1])
    run(gemm._replace(out=rows))
    return combine(rows, row_of_pair, weights)
