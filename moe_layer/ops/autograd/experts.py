"""`fused_experts` as one op, and its backward as another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer.core.custom_ops import declare_role, kernel_op
from moe_layer.core.types import PLAIN, ExpertsCall, ExpertWeights, Permutation, Projection, Weight
from moe_layer.kernels import sort
from moe_layer.kernels.experts import ExpertsPass, Remote, empty_gradient
from moe_layer.kernels.gemm import runner
from moe_layer.kernels.runtime.tape import ops_are_watched
from moe_layer.kernels.runtime.taped import taped
from moe_layer.ops import reference
from moe_layer.ops.autograd import border, chunked
from moe_layer.ops.autograd.border import Scalars

_FORWARD_ONLY = {"down_fp8", "down_fp8_scales"}
_ONLY_TO_RECOMPUTE = {"up_fp8", "up_fp8_scales"}


def fused_experts(call: ExpertsCall) -> Tensor:
    tensors, scalars = border.flatten(call)
    if torch.compiler.is_compiling() or type(call.x) is not Tensor or ops_are_watched():
        return _forward_op(tensors, *scalars)[0]
    return _Eager.apply(scalars, *tensors)


def experts_pass(call: ExpertsCall, permutation: Permutation, remote: Remote | None = None) -> ExpertsPass:
    return ExpertsPass(call, permutation, functools.partial(runner.run, backend=call.options.backend), remote)


def with_cast_weights(call: ExpertsCall) -> ExpertsCall:
    """Master weights are cast for the length of one pass, so that backward keeps no copy of them."""

    def cast(projection: Projection) -> Projection:
        return projection._replace(weight=Weight(projection.weight.data.to(call.x.dtype)))

    weights = [projection.weight for projection in call.experts]
    if call.experts.in_fp8 or all(each.format != PLAIN or each.data.dtype == call.x.dtype for each in weights):
        return call
    return call._replace(experts=ExpertWeights(*map(cast, call.experts)))


def with_destinations(wanted: Sequence[str], call: ExpertsCall) -> set[str]:
    """Beside the gradients that autograd wants, those that are added in place."""
    return {*wanted, *(name for name, projection in call.experts._asdict().items() if projection.grad is not None)}


def empty_gradients(tensors: Sequence[Tensor], scalars: Scalars, wanted: Sequence[str]) -> list[Tensor]:
    named = dict(zip(border.names_of(scalars), tensors, strict=True))
    inputs = [named[name] for name in wanted]
    return [empty_gradient(tensor) if tensor.ndim == 3 else tensor.new_empty(tensor.shape) for tensor in inputs]


def _forward(tensors: Sequence[Tensor], *scalars: Any) -> list[Tensor]:
    """y, the pre-activation and the permutation."""
    return list(taped(_run_forward, tensors, [scalars]))


def _run_forward(*arguments: Any) -> list[Tensor]:
    *tensors, scalars = arguments
    call = with_cast_weights(border.unflatten(tensors, scalars))
    permutation = sort.sort_pairs(call.expert_ids, call.experts.up.weight.shape[0], call.options.rows)
    results = (
        chunked.forward(call, experts_pass) if chunked.is_long(call) else experts_pass(call, permutation).forward()
    )
    return [*results, *permutation]


def _fake_forward(tensors: Sequence[Tensor], *scalars: Any) -> list[Tensor]:
    x, expert_ids, _, experts, options = border.unflatten(tensors, scalars)
    E, width, _ = experts.up.weight.shape
    hidden = x.new_empty(options.kept_rows, width)
    return [x.new_empty(x.shape), hidden, *reference.empty_permutation(expert_ids, E, options.rows)]


def _backward(
    tensors: Sequence[Tensor], kept: Sequence[Tensor], dy: Tensor, wanted: str, *scalars: Any
) -> list[Tensor]:
    """The `wanted` gradients, whose names have commas between."""
    return list(taped(_run_backward, [*tensors, *kept, dy], [wanted, scalars]))


def _run_backward(*arguments: Any) -> list[Tensor]:
    *tensors, hidden, offsets, pair_of_row, row_of_pair, dy, wanted, scalars = arguments
    call, names = with_cast_weights(border.unflatten(tensors, scalars)), wanted.split(",")
    if chunked.is_long(call):
        grads = chunked.backward(call, experts_pass, hidden, dy, names, with_destinations(names, call))
    else:
        backward = experts_pass(call, Permutation(offsets, pair_of_row, row_of_pair)).backward
        grads = backward(hidden, dy, with_destinations(names, call))
    return [grads[name] for name in names]


def keep(ctx: Any, tensors: Sequence[Tensor], scalars: Scalars, kept: Sequence[Tensor], may_recompute: bool) -> None:
    ctx.names = border.names_of(scalars)
    if "down_fp8" in ctx.names:
        unwanted = _FORWARD_ONLY | (set() if may_recompute else _ONLY_TO_RECOMPUTE)
        tensors, scalars = border.without(tensors, scalars, unwanted)
    ctx.save_for_backward(*tensors, *kept)
    ctx.scalars, ctx.inputs = scalars, len(tensors)


def differentiate(
    backward: Callable[..., list[Tensor]], ctx: Any, needed: Sequence[bool], dy: Tensor | None
) -> list[Tensor | None]:
    """A gradient or None for each of the call's tensors."""
    if dy is None:
        return [None] * len(needed)
    saved, wanted = list(ctx.saved_tensors), [name for name, need in zip(ctx.names, needed, strict=True) if need]
    grads = iter(backward(saved[: ctx.inputs], saved[ctx.inputs :], dy.contiguous(), ",".join(wanted), *ctx.scalars))
    return [next(grads) if need else None for need in needed]


def _recomputes(scalars: Scalars) -> bool:
    options = border.options_of(scalars)
    return options.kept_rows < options.rows


def _keep_for_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    keep(ctx, inputs[0], inputs[1:], output[1:], _recomputes(inputs[1:]))
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient as large as the pre-activation


def _op_backward(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    needed, *scalars = ctx.needs_input_grad
    return differentiate(_backward_op, ctx, needed, grads[0]), *[None] * len(scalars)


_forward_op = kernel_op("experts", f"(Tensor[] tensors, {border.SCALARS}) -> Tensor[]")(_forward)
# It writes to a `GradDestination` undeclared: nothing in a graph reads one, and a compiler might copy it otherwise.
_backward_op = kernel_op(
    "experts_backward", f"(Tensor[] tensors, Tensor[] kept, Tensor dy, str wanted, {border.SCALARS}) -> Tensor[]"
)(_backward)
declare_role("experts", "moe_layer::experts")
_forward_op.register_fake(_fake_forward)
_backward_op.register_fake(
    lambda tensors, _, dy, wanted, *scalars: empty_gradients(tensors, scalars, wanted.split(","))
)
_forward_op.register_autograd(_op_backward, setup_context=_keep_for_op)


class _Eager(torch.autograd.Function):
    """The same two functions without torch's op dispatcher, which costs a small batch a quarter of its host time."""

    @staticmethod
    def forward(ctx: Any, scalars: Scalars, *tensors: Tensor) -> Tensor:
        y, *kept = _forward(tensors, *scalars)
        keep(ctx, tensors, scalars, kept, _recomputes(scalars))
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return None, *differentiate(_backward, ctx, ctx.needs_input_grad[1:], dy)
