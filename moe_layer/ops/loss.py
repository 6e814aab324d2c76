"""Losses and log-probabilities from a language model's hidden states, without the logits matrix."""

import math
import sys
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.core.checks import FLOATS, INDICES, require, require_int, require_one_of, require_tensor
from moe_layer.core.precision import compute_dtype, is_autocast
from moe_layer.core.types import LogitTransform
from moe_layer.ops.head import HeadOptions, through_head


class TokenScores(NamedTuple):
    """Each has the shape of the labels, and is zero where a label is ignored."""

    log_probs: Tensor
    entropy: Tensor  # in nats
    is_top1: Tensor  # bool: the label has the largest logit
    mean_logits: Tensor  # over the vocabulary, with no gradient


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    max_targets: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """cross_entropy(hidden @ weight.T, labels) in fp32, without ever holding more than a chunk of the logits.

    Args:
        hidden: [..., H].
        weight: [V, H]. If FSDP2 holds it sharded, all ranks must call; its gradient is then the mean over them.
        labels: [...], already shifted. One that is neither in [0, V) nor `ignore_index` raises on the CPU; on a GPU,
            where looking would cost a host wait, it makes the loss and the gradients NaN.
        bias: [V].
        scale: multiplies the logits.
        softcap: then turns each logit x into softcap · tanh(x / softcap).
        reduction: "sum", or "mean" over the labels that are not ignored (0 if there is none).
        max_targets: a bound on the labels that are not ignored. Only so many tokens then go through the GEMMs. A bound
            that is too low is treated like a stray label.
    """
    require_one_of("reduction", reduction, ("mean", "sum"))
    call = _checked_call(hidden, weight, bias, labels, LogitTransform(scale, softcap), ignore_index, backend)
    targets, _ = _targets_only(call, max_targets)
    total = _SummedLoss.apply(*targets, _wanted(targets))
    return total if reduction == "sum" else total / (labels != ignore_index).sum().clamp(min=1)


@overload
def linear_log_probs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, with_stats: Literal[False] = False, **options: Any
) -> Tensor: ...
@overload
def linear_log_probs(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, with_stats: Literal[True], **options: Any
) -> TokenScores: ...
def linear_log_probs(  # type: ignore[misc]
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    ignore_index: int = -100,
    with_stats: bool = False,
    max_targets: int | None = None,
    backend: str = "auto",
) -> Tensor | TokenScores:
    """Each label's log-probability under softmax(hidden @ weight.T), in fp32, and 0 where the label is ignored.

    The arguments that it shares with `linear_cross_entropy` mean the same.

    Args:
        temperature: divides the logits, after the soft cap.
        with_stats: returns `TokenScores`, whose entropy has a gradient too.
        max_targets: by default the targets are counted, which waits for the GPU. Where that is impossible, in a
            compiled function or a CUDA graph, all tokens go through the GEMMs.
    """
    transform = LogitTransform(scale, softcap, temperature)
    call = _checked_call(hidden, weight, bias, labels, transform, ignore_index, backend)
    is_traced = torch.compiler.is_compiling() or (labels.is_cuda and torch.cuda.is_current_stream_capturing())
    if max_targets is None and not is_traced and not labels.is_meta:
        max_targets = int((labels != ignore_index).sum())
    targets, rows = _targets_only(call, max_targets)

    def of_every_token(values: Tensor) -> Tensor:
        spread = values if rows is None else values.new_zeros(labels.numel()).index_copy(0, rows, values)
        return spread.view(labels.shape)

    losses, *stats = map(of_every_token, _TokenLosses.apply(*targets, _wanted(targets), with_stats))
    return TokenScores(-losses, stats[0], stats[1] > 0, stats[2]) if with_stats else -losses


class _Call(NamedTuple):
    hidden: Tensor  # [T, H]
    weight: Tensor  # whole
    bias: Tensor | None
    labels: Tensor  # [T]
    options: HeadOptions
    divisors: tuple[int, int, int]  # of the three gradients: the ranks that will sum them


def _checked_call(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    transform: LogitTransform,
    ignore_index: int,
    backend: str,
) -> _Call:
    require_one_of("backend", backend, ("auto", "torch", "triton"))
    require(type(ignore_index) is int and abs(ignore_index) < 2**63, "ignore_index", "an integer", ignore_index)
    for name, value in zip(LogitTransform._fields, transform, strict=True):
        is_positive = isinstance(value, int | float) and 0 < value < math.inf
        require(is_positive or (name == "softcap" and value is None), name, "a positive number", value)
    require(isinstance(hidden, Tensor) and not _is_sharded(hidden), "hidden", "a plain tensor", type(hidden))
    require_tensor("hidden", hidden, (*hidden.shape[:-1], "H"), FLOATS)
    # A sharded weight may be a master weight in fp32.
    dtypes = FLOATS if _is_sharded(weight) or is_autocast(hidden) else (hidden.dtype,)
    require_tensor("weight", weight, ("V", hidden.shape[-1]), dtypes, hidden.device)
    require(weight.numel() > 0, "weight", "non-empty", weight.shape)
    if bias is not None:
        require_tensor("bias", bias, weight.shape[:1], dtypes, hidden.device)
    require_tensor("labels", labels, hidden.shape[:-1], INDICES, hidden.device)

    dtype = compute_dtype(hidden)
    options = HeadOptions(ignore_index, transform, resolve_backend(backend, hidden.device, dtype) != "torch", dtype)
    (weight, weight_ranks), (bias, bias_ranks) = _gathered(weight), _gathered(bias)
    flat = hidden.reshape(-1, hidden.shape[-1])
    return _Call(flat, weight, bias, labels.flatten().contiguous(), options, (1, weight_ranks, bias_ranks))


def _is_sharded(tensor: Tensor) -> bool:
    dtensor = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever one exists
    return dtensor is not None and isinstance(tensor, dtensor.DTensor)


def _gathered(tensor: Any) -> tuple[Any, int]:
    """The whole tensor, whose backward sums over the ranks that hold it; and their number."""
    if not _is_sharded(tensor):
        return tensor, 1
    from torch.distributed.tensor import Partial

    mesh = tensor.device_mesh
    return tensor.full_tensor(grad_placements=[Partial()] * mesh.ndim), mesh.size()


def _targets_only(call: _Call, max_targets: int | None) -> tuple[_Call, Tensor | None]:
    """The call on `max_targets` tokens, among which are all that have a label; and which tokens those are."""
    if max_targets is not None:
        require_int("max_targets", max_targets, 0)
    if max_targets is None or max_targets >= len(call.labels):
        return call, None
    is_ignored = call.labels == call.options.ignore_index
    suffices = (~is_ignored).sum() <= max_targets
    if call.labels.device.type == "cpu" and not torch.compiler.is_compiling():
        require(bool(suffices), "max_targets", f"at least the {int((~is_ignored).sum())} targets", max_targets)
    rows = is_ignored.to(torch.uint8).argsort(stable=True)[: max(max_targets, 1)]
    stray_label = max(len(call.weight), call.options.ignore_index + 1)
    labels = torch.where(suffices, call.labels[rows], stray_label)
    return call._replace(hidden=call.hidden.index_select(0, rows), labels=labels), rows


def _wanted(call: _Call) -> tuple[bool, ...]:
    return tuple(torch.is_grad_enabled() and each is not None and each.requires_grad for each in call[:3])


class _SummedLoss(torch.autograd.Function):
    """Three GEMMs in all, every one of them in forward. Backward only scales what forward left."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: HeadOptions,
        divisors: tuple[int, ...],
        wanted: tuple[bool, ...],
    ) -> Tensor:
        losses, grads = through_head((hidden, weight, bias), labels, options, wanted)
        ctx.save_for_backward(*grads)
        _remember(ctx, (hidden, weight, bias), options, divisors)
        return losses.sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_finished(ctx, ctx.saved_tensors, grad), *[None] * 4


class _TokenLosses(torch.autograd.Function):
    """Under a frozen head, a token's gradient is a multiple of one vector, which forward computes beside its logits.

    The gradient of the head's weight, or through the entropy, depends on what backward brings, and so costs the logits
    a second time.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        options: HeadOptions,
        divisors: tuple[int, ...],
        wanted: tuple[bool, ...],
        with_stats: bool,
    ) -> tuple[Tensor, ...]:
        ctx.head_is_frozen = not any(wanted[1:])
        early = (wanted[0] and ctx.head_is_frozen, False, False)
        values, grads = through_head((hidden, weight, bias), labels, options, early, with_stats=with_stats)
        ctx.save_for_backward(hidden, weight, bias, labels, values, grads[0])
        _remember(ctx, (hidden, weight, bias), options, divisors)
        columns = tuple(column.clone() for column in values.unbind(1))
        ctx.mark_non_differentiable(*columns[2:])
        ctx.set_materialize_grads(False)
        return columns

    @staticmethod
    def backward(ctx: Any, by_loss: Tensor | None, *by_stats: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, labels, values, grad_hidden = ctx.saved_tensors
        zeros, by_entropy = values.new_zeros(len(values)), by_stats[0] if by_stats else None
        by_loss = zeros if by_loss is None else by_loss
        if ctx.head_is_frozen and by_entropy is None:
            return *_finished(ctx, [grad_hidden, None, None], by_loss[:, None]), *[None] * 5
        slopes = torch.stack([by_loss, zeros if by_entropy is None else by_entropy], 1)
        # Scaled to at most 1, the logits' gradient stays within fp16's range whatever the loss scale.
        largest = torch.cat([slopes.flatten(), slopes.new_full((1,), 1e-30)]).abs().max()
        upstream = torch.cat([slopes / largest, values[:, 1:2] if by_stats else zeros[:, None]], 1)
        wanted = tuple(ctx.needs_input_grad[:3])
        _, grads = through_head((hidden, weight, bias), labels, ctx.options, wanted, upstream=upstream)
        return *_finished(ctx, grads, largest), *[None] * 5


def _remember(ctx: Any, operands: tuple[Tensor | None, ...], options: HeadOptions, divisors: tuple[int, ...]) -> None:
    ctx.dtypes = [None if each is None else each.dtype for each in operands]
    ctx.options, ctx.divisors = options, divisors


def _finished(ctx: Any, grads: Any, scale: Tensor) -> list[Tensor | None]:
    """The gradients of hidden, weight and bias, from those that `through_head` gave."""
    if torch.is_grad_enabled():
        raise RuntimeError("the fused head has no second derivative, so it cannot take create_graph=True")
    return [
        _scaled(grad, scale / (ctx.options.headroom * divisor), dtype, ctx.options.use_kernel) if is_needed else None
        for grad, is_needed, divisor, dtype in zip(grads, ctx.needs_input_grad, ctx.divisors, ctx.dtypes, strict=False)
    ]


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype, use_kernel: bool) -> Tensor:
    """Rounds once, after the loss scale has been applied, and makes no copy in fp32."""
    if torch.compiler.is_compiling():
        return (gradient * scale).to(dtype)
    out = torch.empty_like(gradient, dtype=dtype)
    if not use_kernel or scale.ndim > 0:
        return torch.mul(gradient, scale, out=out)
    from moe_layer.kernels.loss import scale_into  # imports Triton

    scale_into(out, gradient, scale)
    return out
