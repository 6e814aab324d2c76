"""The language-model head and its cross-entropy in one op, a chunk of tokens at a time.

While a chunk's logits exist, they are turned into their own gradient and multiplied out, so that nothing is computed
twice: three GEMMs in all, every one of them in forward. Backward only scales what forward left.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.core.checks import FLOATS, INDICES, require, require_one_of, require_tensor
from moe_layer.core.precision import accumulation_dtype, compute_dtype, is_autocast

# The bytes of one chunk's logits. Fewer, larger chunks mean fewer passes over the weight and its gradient.
CHUNK_BYTES = 5 * 2**28
FROZEN_CHUNK_BYTES = 5 * 2**26  # with no gradient of the weight to add to, more chunks cost little
_TORCH_CHUNK_BYTES = {"cuda": 2**28, "cpu": 2**24}  # that backend also holds them in fp32
_TILE = 128  # chunks are whole GEMM tiles high, and their rows are aligned


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    backend: str = "auto",
) -> Tensor:
    """cross_entropy(hidden @ weight.T, labels) in fp32, without ever holding more than a chunk of the logits.

    Args:
        hidden: [..., H].
        weight: [V, H]. If FSDP2 holds it sharded, all ranks must call; its gradient is then the mean over them.
        labels: [...], already shifted. One that is neither in [0, V) nor `ignore_index` raises on the CPU; on a GPU,
            where looking would cost a host wait, it makes the loss and the gradients NaN.
        reduction: "sum", or "mean" over the labels that are not ignored (0 if there is none).
    """
    require_one_of("reduction", reduction, ("mean", "sum"))
    require_one_of("backend", backend, ("auto", "torch", "triton"))
    require(type(ignore_index) is int and abs(ignore_index) < 2**63, "ignore_index", "an integer", ignore_index)
    require(isinstance(hidden, Tensor) and not _is_sharded(hidden), "hidden", "a plain tensor", type(hidden))
    require_tensor("hidden", hidden, (*hidden.shape[:-1], "H"), FLOATS)
    sharded = _is_sharded(weight)  # and so perhaps a master weight in fp32
    dtypes = FLOATS if sharded or is_autocast(hidden) else (hidden.dtype,)
    require_tensor("weight", weight, ("V", hidden.shape[-1]), dtypes, hidden.device)
    require(weight.numel() > 0, "weight", "non-empty", weight.shape)
    require_tensor("labels", labels, hidden.shape[:-1], INDICES, hidden.device)

    dtype = compute_dtype(hidden)
    use_kernel = resolve_backend(backend, hidden.device, dtype) != "torch"
    weight, ranks = _gathered(weight) if sharded else (weight, 1)
    hidden, labels = hidden.reshape(-1, hidden.shape[-1]), labels.flatten().contiguous()
    wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in (hidden, weight)]
    total = _SummedLoss.apply(hidden, weight, labels, ignore_index, dtype, use_kernel, *wanted, ranks)
    return total if reduction == "sum" else total / (labels != ignore_index).sum().clamp(min=1)


def _is_sharded(tensor: Tensor) -> bool:
    dtensor = sys.modules.get("torch.distributed.tensor")  # slow to import, and loaded wherever one exists
    return dtensor is not None and isinstance(tensor, dtensor.DTensor)


def _gathered(weight: Any) -> tuple[Tensor, int]:
    """The whole weight, whose backward sums over the ranks that hold it; and their number."""
    from torch.distributed.tensor import Partial

    mesh = weight.device_mesh
    return weight.full_tensor(grad_placements=[Partial()] * mesh.ndim), mesh.size()


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        ignore_index: int,
        dtype: torch.dtype,
        use_kernel: bool,
        hidden_wanted: bool,
        weight_wanted: bool,
        ranks: int,
    ) -> Tensor:
        total, grad_hidden, grad_weight = _loss_and_gradients(
            hidden.to(dtype), weight.to(dtype), labels, ignore_index, use_kernel, hidden_wanted, weight_wanted
        )
        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.dtypes, ctx.headroom, ctx.ranks = (hidden.dtype, weight.dtype), _headroom(dtype), ranks
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("linear_cross_entropy has no second derivative, so it cannot take create_graph=True")
        grad_hidden, grad_weight = ctx.saved_tensors
        scale = grad / ctx.headroom
        return (
            _scaled(grad_hidden, scale, ctx.dtypes[0]) if ctx.needs_input_grad[0] else None,
            _scaled(grad_weight, scale / ctx.ranks, ctx.dtypes[1]) if ctx.needs_input_grad[1] else None,
            *[None] * 7,
        )


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds once, after the loss scale has been applied, and makes no copy in fp32."""
    if torch.compiler.is_compiling():
        return (gradient * scale).to(dtype)
    return torch.mul(gradient, scale, out=torch.empty_like(gradient, dtype=dtype))


def _headroom(dtype: torch.dtype) -> float:
    """The logits' gradient is rounded before the loss scale is known. Unscaled, fp16 would flush its small values."""
    return 2.0**15 if dtype == torch.float16 else 1.0


@torch.library.custom_op("moe_layer::linear_cross_entropy", mutates_args=())
def _loss_and_gradients(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ignore_index: int,
    use_kernel: bool,
    hidden_wanted: bool,
    weight_wanted: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The summed loss, and its gradients in fp32, times the headroom. One that is not wanted has no rows."""
    T, V = hidden.shape[0], weight.shape[0]
    if labels.device.type == "cpu":
        _check_labels(labels, V, ignore_index)
    total, grad_hidden, grad_weight = _empty_results(hidden, weight, hidden_wanted, weight_wanted)
    if T == 0:
        return total.zero_(), grad_hidden, grad_weight.zero_()
    if use_kernel:
        from moe_layer.kernels import loss as kernels  # imports Triton
    row_op_ = kernels.cross_entropy_ if use_kernel else cross_entropy_
    gradient_scale = _headroom(hidden.dtype) if hidden_wanted or weight_wanted else None

    budget = CHUNK_BYTES if use_kernel else _TORCH_CHUNK_BYTES.get(hidden.device.type, 2**26)
    budget = budget if weight_wanted else min(budget, FROZEN_CHUNK_BYTES)
    height = _chunk_height(T, budget // (V * hidden.element_size()))
    buffer, losses = hidden.new_empty(height, _round_up(V, _TILE))[:, :V], []
    for start in range(0, T, height):
        chunk = slice(start, start + height)
        rows = hidden[chunk].masked_fill(labels[chunk, None] == ignore_index, 0)  # padding may hold NaN
        logits = torch.mm(rows, weight.T, out=buffer[: len(rows)])
        losses.append(row_op_(logits, labels[chunk], ignore_index, gradient_scale))
        if hidden_wanted:
            _wide_product(logits, weight, grad_hidden[chunk], accumulate=False)
        if weight_wanted:
            _wide_product(logits.T, rows, grad_weight, accumulate=start > 0)
    return torch.cat(losses).sum(), grad_hidden, grad_weight


def _empty_results(
    hidden: Tensor, weight: Tensor, hidden_wanted: bool, weight_wanted: bool
) -> tuple[Tensor, Tensor, Tensor]:
    wide = accumulation_dtype(hidden.dtype)
    return (
        hidden.new_empty((), dtype=wide),
        hidden.new_empty(hidden.shape if hidden_wanted else 0, dtype=wide),
        weight.new_empty(weight.shape if weight_wanted else 0, dtype=wide),
    )


_loss_and_gradients.register_fake(lambda hidden, weight, *options: _empty_results(hidden, weight, *options[-2:]))


def cross_entropy_(logits: Tensor, labels: Tensor, ignore_index: int, gradient_scale: float | None) -> Tensor:
    """Each row's loss. Given a scale, it overwrites `logits` with their gradient times that scale."""
    ignored, valid = (labels == ignore_index)[:, None], ((labels >= 0) & (labels < logits.shape[1]))[:, None]
    column = torch.where(valid, labels[:, None], 0).long()
    log_probability = logits.log_softmax(1, dtype=accumulation_dtype(logits.dtype))
    factor = torch.where(ignored, 0.0, torch.where(valid, 1.0, torch.nan))
    losses = -log_probability.gather(1, column) * factor
    if gradient_scale is not None:
        gradient = log_probability.exp_().scatter_add_(1, column, log_probability.new_full(column.shape, -1))
        torch.mul(gradient, factor * gradient_scale, out=logits)
    return losses[:, 0]


def _wide_product(left: Tensor, right: Tensor, out: Tensor, *, accumulate: bool) -> None:
    """out (+)= left @ right, where `out` may be wider than the operands."""
    if out.is_cuda and out.dtype != left.dtype:
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(accumulate), out=out)
    else:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(accumulate))


def _chunk_height(tokens: int, limit: int) -> int:
    """As few chunks as `limit` allows, and of nearly equal height."""
    limit = max(limit - limit % _TILE, _TILE)
    chunks = -(-tokens // limit)
    return min(_round_up(-(-tokens // chunks), _TILE), tokens)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _check_labels(labels: Tensor, vocabulary: int, ignore_index: int) -> None:
    stray = labels[((labels < 0) | (labels >= vocabulary)) & (labels != ignore_index)]
    require(not len(stray), "labels", f"in [0, {vocabulary}) or ignore_index ({ignore_index})", stray[:5].tolist())
