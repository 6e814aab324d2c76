"""Linear recurrences over packed sequences. Each head has a state [K, V], which is zero where a document begins:

    state = exp(log_decay) * state
    state += strength * k ⊗ v                    Mamba-2
    state += strength * k ⊗ (v - k @ state)      the delta rule
    out = q @ state

Backward keeps only the inputs.
"""

from typing import Any

import torch
from torch import Tensor

from moe_layer.core.backends import resolve_backend
from moe_layer.core.checks import require
from moe_layer.core.custom_ops import declare_role
from moe_layer.ops.recurrent import chunked

_WIDEST = 128  # head that the kernels hold in registers
_NORM_EPSILON = 1e-6


def gated_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, position_ids: Tensor, *, backend: str = "auto"
) -> Tensor:
    """The recurrence of gated delta nets and of Kimi Delta Attention, as [B, S, heads, V] in the dtype of `v`.

    Args:
        q, k: [B, S, key heads, K]. Both are normalised here, and q is then scaled by K ** -0.5.
        v: [B, S, heads, V]. Consecutive heads share a key head.
        log_decay: [B, S, heads], or [B, S, heads, K] with one for each channel. At most 0.
        beta: [B, S, heads].
        position_ids: [B, S], counting from 0 in each document of each sequence.
    """
    q, k = _normalised(q) * q.shape[-1] ** -0.5, _normalised(k)
    return _run(q, k, v, log_decay, beta, position_ids, True, backend)


def state_space_scan(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, position_ids: Tensor, *, backend: str = "auto"
) -> Tensor:
    """Mamba-2's scan without its skip term, in the shape and dtype of `x`.

    Args:
        x: [B, S, heads, V].
        dt: [B, S, heads], the positive step sizes.
        A: [heads], the negative rates.
        B, C: [B, S, groups, K].
        position_ids: [B, S], counting from 0 in each document of each sequence.
    """
    return _run(C, B, x, _widened(dt) * A, dt, position_ids, False, backend)


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _normalised(x: Tensor) -> Tensor:
    x = _widened(x)
    return x * (x.square().sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    position_ids: Tensor,
    delta: bool,
    backend: str,
) -> Tensor:
    require(v.ndim == 4, "the values", "of shape [batch, sequence, heads, channels]", v.shape)
    fits = k.ndim == 4 and q.shape == k.shape and k.shape[:2] == v.shape[:2] and v.shape[2] % k.shape[2] == 0
    require(fits, "the queries and keys", "of one shape, with heads that divide the values'", (q.shape, k.shape))
    require(strength.shape == v.shape[:3], "beta or dt", "of shape [batch, sequence, heads]", strength.shape)
    fits = log_decay.shape == v.shape[:3] or log_decay.shape == (*v.shape[:3], k.shape[3])
    require(fits, "log_decay", "of shape [batch, sequence, heads], or with the keys' channels too", log_decay.shape)
    require(position_ids.shape == v.shape[:2], "position_ids", "of shape [batch, sequence]", position_ids.shape)
    # On a GPU, products of fp32 operands would be rounded to TF32.
    suits_kernels = max(k.shape[3], v.shape[3]) <= _WIDEST and not (v.is_cuda and v.dtype == torch.float32)
    uses_kernels = suits_kernels and resolve_backend(backend, v.device, v.dtype) != "torch"
    wide = torch.promote_types(v.dtype, torch.float32)
    inputs = q.to(v.dtype), k.to(v.dtype), v, log_decay.to(wide), strength.to(wide), position_ids.int()
    return _recurrence(*inputs, delta, uses_kernels)


def _implementation(uses_kernels: bool) -> Any:
    if not uses_kernels:
        return chunked.Recurrence
    from moe_layer.kernels.recurrent.recurrence import Recurrence

    return Recurrence


@torch.library.custom_op("moe_layer::recurrence", mutates_args=())
def _recurrence(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    position_ids: Tensor,
    delta: bool,
    uses_kernels: bool,
) -> Tensor:
    with torch.autocast(v.device.type, enabled=False):
        return _implementation(uses_kernels)(q, k, v, log_decay, strength, position_ids, delta).forward()


@torch.library.custom_op("moe_layer::recurrence_backward", mutates_args=())
def _recurrence_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    position_ids: Tensor,
    delta: bool,
    uses_kernels: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    with torch.autocast(v.device.type, enabled=False):
        return _implementation(uses_kernels)(q, k, v, log_decay, strength, position_ids, delta).backward(dout)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _derivative(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
    return *_recurrence_backward(dout, *ctx.saved_tensors, *ctx.options), None, None, None


_recurrence.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))
_recurrence_backward.register_fake(lambda dout, *inputs: tuple(each.new_empty(each.shape) for each in inputs[:5]))
_recurrence.register_autograd(_derivative, setup_context=_keep_inputs)
declare_role("attention", "moe_layer::recurrence")
