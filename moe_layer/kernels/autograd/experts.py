"""`fused_experts` as one op, and its backward as another."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer import reference
from moe_layer.kernels import block, products, sort
from moe_layer.kernels.block import INPUTS, Block, empty_gradient
from moe_layer.kernels.launch import kernel_op
from moe_layer.kernels.replay import replayed
from moe_layer.kernels.spec import Activation, ExpertWeights, Permutation

# Both ops start with the block's inputs and end with its options.
_INPUTS = ", ".join(f"Tensor? {name}" for name in INPUTS)
_OPTIONS = "str activation, float limit, bool interleaved, bool pre_mul, str backend"
_COUNT = len(INPUTS)
_FORWARD_ONLY = {"up_values", "up_scales", "down_values", "down_scales"}


def fused_experts(
    x: Tensor,
    experts: ExpertWeights,
    expert_ids: Tensor,
    weights: Tensor,
    activation: Activation,
    pre_mul: bool,
    rows: int,
    backend: str,
) -> Tensor:
    small = [None if tensor is None else tensor.contiguous() for tensor in experts[2:]]
    inputs = (x.contiguous(), weights.contiguous(), experts.up, experts.down, *small)
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in inputs)
    arguments = (*inputs, expert_ids.contiguous(), rows, trains, *activation, pre_mul, backend)
    eager = not torch.compiler.is_compiling() and type(x) is Tensor
    return _Eager.apply(*arguments) if eager else _forward_op(*arguments)[0]


def _unpack(arguments: Sequence[Any], permutation: Permutation) -> tuple[Block, block.Run]:
    x, weights, *experts = arguments[:_COUNT]
    *activation, pre_mul, backend = arguments[-5:]
    call = Block(x, ExpertWeights(*experts), weights, permutation, Activation(*activation), pre_mul)
    return call, functools.partial(products.run, backend=backend)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(replayed(_run_forward, arguments[: _COUNT + 1], arguments[_COUNT + 1 :]))


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    up, (expert_ids, rows, keep_hidden) = arguments[2], arguments[_COUNT:-5]
    call, run = _unpack(arguments, sort.sort_pairs(expert_ids, up.shape[0], rows))
    y, hidden = block.forward(call, keep_hidden, run)
    return y, y.new_empty(0, up.shape[1]) if hidden is None else hidden, *call.permutation


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, up, (expert_ids, rows, keep_hidden) = arguments[0], arguments[2], arguments[_COUNT:-5]
    hidden = x.new_empty(rows if keep_hidden else 0, up.shape[1])
    return x.new_empty(x.shape), hidden, *reference.empty_permutation(expert_ids, up.shape[0], rows)


def _backward(*arguments: Any) -> list[Tensor]:
    """Returns the wanted gradients alone."""
    return list(replayed(_run_backward, arguments[:-6], (tuple(arguments[-6]), *arguments[-5:])))


def _run_backward(*arguments: Any) -> list[Tensor]:
    expert_ids, hidden, *permutation, dy, wanted = arguments[_COUNT:-5]
    call, run = _unpack(arguments, Permutation(*permutation))
    names = [name for name, needed in zip(INPUTS, wanted, strict=True) if needed]
    grads = block.backward(call, hidden, dy, expert_ids, set(names), run)
    return [grads[name] for name in names]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    inputs = [tensor for tensor, needed in zip(arguments[:_COUNT], arguments[-6], strict=True) if needed]
    return [empty_gradient(tensor) if tensor.ndim == 3 else tensor.new_empty(tensor.shape) for tensor in inputs]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    expert_ids = None if inputs[INPUTS.index("down_bias")] is None else inputs[_COUNT]
    kept = [None if name in _FORWARD_ONLY else tensor for name, tensor in zip(INPUTS, inputs, strict=False)]
    ctx.save_for_backward(*kept, expert_ids, *output[1:])
    ctx.options = inputs[-5:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd fills a zero gradient as large as `hidden`


def _differentiate(
    backward: Callable[..., list[Tensor]], ctx: Any, dy: Tensor | None, *_: None
) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * len(ctx.needs_input_grad)
    grads = iter(backward(*ctx.saved_tensors, dy.contiguous(), list(ctx.needs_input_grad[:_COUNT]), *ctx.options))
    return tuple([next(grads) if needed else None for needed in ctx.needs_input_grad])


_forward_op = kernel_op(
    "experts",
    f"({_INPUTS}, Tensor expert_ids, SymInt rows, bool keep_hidden, {_OPTIONS})"
    " -> (Tensor y, Tensor hidden, Tensor offsets, Tensor pair_of_row, Tensor row_of_pair)",
)(_forward)
_backward_op = kernel_op(
    "experts_backward",
    f"({_INPUTS}, Tensor? expert_ids, Tensor hidden, Tensor offsets, Tensor pair_of_row, Tensor row_of_pair,"
    f" Tensor dy, bool[] wanted, {_OPTIONS}) -> Tensor[]",
)(_backward)
_forward_op.register_fake(_fake_forward)
_backward_op.register_fake(_fake_backward)
_forward_op.register_autograd(functools.partial(_differentiate, _backward_op), setup_context=_keep)


class _Eager(torch.autograd.Function):
    """The same two functions without the dispatcher, which costs a small batch a quarter of its host time."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        results = _forward(*arguments)
        _keep(ctx, arguments, results)
        return results[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        return _differentiate(_backward, ctx, *grads)
