"""The language-model head and its softmax in one op, a chunk of tokens at a time.

While a chunk's logits exist, they are turned into their own gradient and multiplied out, so that they need not be kept.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.checks import require
from moe_layer.core.precision import accumulation_dtype
from moe_layer.core.types import LogitTransform

# The bytes of one chunk's logits. Fewer, larger chunks mean fewer passes over the weight and its gradient.
CHUNK_BYTES = 3 * 2**29
FROZEN_CHUNK_BYTES = 5 * 2**26  # with no gradient of the weight to add to, more chunks cost little
_TORCH_CHUNK_BYTES = {"cuda": 2**28, "cpu": 2**24}  # that backend also holds them in fp32
_TILE = 128  # chunks are whole GEMM tiles high, and their rows are aligned
_ALIGNMENT = 8  # cuBLAS is five times as slow on a vocabulary that is no multiple of this


class HeadOptions(NamedTuple):
    ignore_index: int
    transform: LogitTransform
    use_kernel: bool
    dtype: torch.dtype  # of the GEMMs

    @property
    def headroom(self) -> float:
        """The logits' gradient is rounded before the loss scale is known. Unscaled, fp16 would flush small values."""
        return 2.0**15 if self.dtype == torch.float16 else 1.0


def through_head(
    operands: tuple[Tensor, Tensor, Tensor | None],
    labels: Tensor,
    options: HeadOptions,
    wanted: tuple[bool, ...],
    *,
    with_stats: bool = False,
    upstream: Tensor | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """The values of `cross_entropy_` for each token, and the `wanted` gradients of hidden [T, H], weight and bias.

    The gradients are in fp32, times the headroom. One that is not wanted has no rows.
    """
    hidden, weight, bias = (None if each is None else each.to(options.dtype) for each in operands)
    settings = options.ignore_index, *options.transform, options.use_kernel, with_stats
    values, *grads = _through_head(hidden, weight, bias, labels, upstream, *settings, options.headroom, list(wanted))
    return values, grads


@torch.library.custom_op("moe_layer::head", mutates_args=())
def _through_head(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    upstream: Tensor | None,
    ignore_index: int,
    scale: float,
    softcap: float | None,
    temperature: float,
    use_kernel: bool,
    with_stats: bool,
    headroom: float,
    wanted: list[bool],
) -> list[Tensor]:
    T, V = hidden.shape[0], weight.shape[0]
    if labels.device.type == "cpu":
        _check_labels(labels, V, ignore_index)
    values, grad_hidden, grad_weight, grad_bias = _empty_results(hidden, weight, with_stats, wanted)
    grad_bias.zero_()
    if T == 0:
        return [values, grad_hidden, grad_weight.zero_(), grad_bias]
    if use_kernel:
        from moe_layer.kernels import loss as kernels  # imports Triton
    row_op_ = kernels.cross_entropy_ if use_kernel else cross_entropy_
    settings = ignore_index, headroom if any(wanted) else None, LogitTransform(scale, softcap, temperature), with_stats
    hidden_wanted, weight_wanted, bias_wanted = wanted

    budget = CHUNK_BYTES if use_kernel else _TORCH_CHUNK_BYTES.get(hidden.device.type, 2**26)
    budget = budget if weight_wanted else min(budget, FROZEN_CHUNK_BYTES)
    height = _chunk_height(T, budget // (V * hidden.element_size()))
    if padding := -V % _ALIGNMENT if use_kernel or weight.is_cuda else 0:
        weight, bias = F.pad(weight, (0, 0, 0, padding)), None if bias is None else F.pad(bias, (0, padding))
    buffer = hidden.new_empty(height, _round_up(V, _TILE))[:, : V + padding]
    for start in range(0, T, height):
        chunk = slice(start, start + height)
        rows = hidden[chunk].masked_fill(labels[chunk, None] == ignore_index, 0)  # padding may hold NaN
        padded, logits = buffer[: len(rows)], buffer[: len(rows), :V]
        if bias is None:
            torch.mm(rows, weight.T, out=padded)
        else:
            torch.addmm(bias, rows, weight.T, out=padded)
        values[chunk] = row_op_(logits, labels[chunk], *settings, None if upstream is None else upstream[chunk])
        if hidden_wanted:
            _wide_product(padded, weight, grad_hidden[chunk], accumulate=False)
        if weight_wanted:
            _wide_product(logits.T, rows, grad_weight, accumulate=start > 0)
        if bias_wanted:
            grad_bias += logits.sum(0, dtype=grad_bias.dtype)
    return [values, grad_hidden, grad_weight, grad_bias]


def _empty_results(hidden: Tensor, weight: Tensor, with_stats: bool, wanted: list[bool]) -> list[Tensor]:
    wide, shapes = accumulation_dtype(hidden.dtype), (hidden.shape, weight.shape, weight.shape[:1])
    grads = [hidden.new_empty(shape if want else 0, dtype=wide) for shape, want in zip(shapes, wanted, strict=True)]
    return [hidden.new_empty(hidden.shape[0], 4 if with_stats else 1, dtype=wide), *grads]


_through_head.register_fake(lambda hidden, weight, *others: _empty_results(hidden, weight, others[-3], others[-1]))


def cross_entropy_(
    logits: Tensor,
    labels: Tensor,
    ignore_index: int,
    gradient_scale: float | None,
    transform: LogitTransform,
    with_stats: bool,
    upstream: Tensor | None,
) -> Tensor:
    """For each row its loss and, `with_stats`, its entropy, whether the label is the top logit, and the mean logit.

    Given a scale, it overwrites `logits` with their gradient times that scale. That is the gradient of the summed loss,
    unless `upstream` gives three numbers for each row: the gradients of its loss and of its entropy, and that entropy.
    """
    ignored, valid = (labels == ignore_index)[:, None], ((labels >= 0) & (labels < logits.shape[1]))[:, None]
    column = torch.where(valid, labels[:, None], 0).long()
    z = transform(logits.to(accumulation_dtype(logits.dtype)))
    log_probability = z.log_softmax(1)
    factor = torch.where(ignored, 0.0, torch.where(valid, 1.0, torch.nan))
    values = [-log_probability.gather(1, column)]
    if with_stats:
        entropy = torch.special.entr(log_probability.exp()).sum(1, keepdim=True)
        values += [entropy, (z.argmax(1, keepdim=True) == column).to(z.dtype), z.mean(1, keepdim=True)]
    if gradient_scale is not None:
        gradient = log_probability.exp_()
        if upstream is not None:
            by_loss, by_entropy, entropy = upstream.split(1, 1)
            through_entropy = (torch.special.entr(gradient) - gradient * entropy) * by_entropy
        gradient.scatter_add_(1, column, gradient.new_full(column.shape, -1))
        if upstream is not None:
            gradient = gradient * by_loss + through_entropy
        if transform.softcap is not None:
            gradient *= 1 - (z * (transform.temperature / transform.softcap)) ** 2
        slope = gradient_scale * transform.scale / transform.temperature
        torch.mul(gradient, factor.to(z.dtype) * slope, out=logits)
    return torch.cat(values, 1) * factor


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
