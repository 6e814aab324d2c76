"""Runs the `forward` of a recurrent layer's mixer on our ops, so that no family needs an entry for it.

transformers leaves a mixer's convolution and its recurrence to functions that have the same name in every family. Here
a copy of `forward` finds stand-ins under those names. The family's own module is not changed.

The sequence's description travels as `seq_idx`, the one keyword that every layer and mixer hands down.
"""

import functools
import inspect
import math
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import ACT2FN

from moe_layer.core.checks import require
from moe_layer.ops.recurrent.convolution import causal_convolution
from moe_layer.ops.recurrent.recurrence import gated_delta_rule, state_space_scan
from moe_layer.parallel.context import ContextRanks


class _Packing(NamedTuple):
    position_ids: Tensor  # of the whole sequence
    key_heads: int | None  # where the mixer may have repeated them, once for each value head
    ranks: ContextRanks | None  # that split the sequence


def _convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, *, seq_idx: _Packing, **_: Any
) -> Tensor:
    """x is [B, channels, S]."""
    silu = activation in ("silu", "swish")
    convolve = causal_convolution if seq_idx.ranks is None else functools.partial(_convolution_of_run, seq_idx.ranks)
    y = convolve(x.transpose(1, 2), weight, bias, seq_idx.position_ids, silu=silu).transpose(1, 2)
    return y if silu or activation is None else ACT2FN[activation](y)


def _convolution_of_run(
    ranks: ContextRanks, x: Tensor, weight: Tensor, bias: Tensor | None, position_ids: Tensor, *, silu: bool
) -> Tensor:
    """A run's first tokens see the last ones of the rank before, as far as their positions allow."""
    reach, own = weight.shape[1] - 1, position_ids.reshape(len(x), ranks.size, x.shape[1])[:, ranks.rank]
    x = torch.cat([ranks.preceding(x, reach), x], 1)
    # The kernel forgets what precedes a position of 0, so the borrowed tokens count as one document.
    positions = torch.cat([torch.arange(reach, device=x.device).expand(len(x), -1), own], 1)
    return causal_convolution(x, weight, bias, positions, silu=silu)[:, reach:]


def _convolution_of_module(
    module: Any, x: Tensor, cache: None, layer_idx: int, activation: str | None = None, *, seq_idx: _Packing, **_: Any
) -> Tensor:
    return _convolution(x, module.weight.squeeze(1), module.bias, activation, seq_idx=seq_idx)


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    seq_idx: _Packing,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    require(use_qk_l2norm_in_kernel, "use_qk_l2norm_in_kernel", "True on the fast path", False)
    repeats = 1 if seq_idx.key_heads is None else q.shape[2] // seq_idx.key_heads
    q, k, ranks = q[:, :, ::repeats], k[:, :, ::repeats], seq_idx.ranks
    if ranks is None:
        return gated_delta_rule(q, k, v, g, beta, seq_idx.position_ids), None
    ranks.require_divides(v.shape[2])
    (q, k, v), (g, beta) = ranks.to_heads(q, k, v), ranks.to_heads(g, beta)
    return ranks.to_tokens(gated_delta_rule(q, k, v, g, beta, seq_idx.position_ids)), None


def _mamba2(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    seq_idx: _Packing,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    dt = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
    scan = state_space_scan if seq_idx.ranks is None else functools.partial(_scan_of_run, seq_idx.ranks)
    return scan(x, dt, A, B, C, seq_idx.position_ids).float() + D[:, None] * x.float()


def _scan_of_run(
    ranks: ContextRanks, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, position_ids: Tensor
) -> Tensor:
    ranks.require_divides(x.shape[2])
    (x, B, C), (dt,) = ranks.to_heads(x, B, C), ranks.to_heads(dt)
    return ranks.to_tokens(state_space_scan(x, dt, ranks.own_heads(A), B, C, position_ids))


def _mamba2_of_module(
    mixer: Any, x: Tensor, B: Tensor, C: Tensor, dt: Tensor, cache: None, *, seq_idx: _Packing, **_: Any
) -> Tensor:
    x, A = x.unflatten(2, (mixer.num_heads, -1)), -mixer.A_log.float().exp()
    B, C = B.unflatten(2, (mixer.n_groups, -1)), C.unflatten(2, (mixer.n_groups, -1))
    y = _mamba2(x, dt, A, B, C, seq_idx=seq_idx, D=mixer.D, dt_bias=mixer.dt_bias, dt_limit=mixer.time_step_limit)
    return y.flatten(2)


def _decline(*args: Any, **kwargs: Any) -> None:
    """A mixer whose fused kernel returns nothing takes its steps one by one."""


_CONVOLUTIONS: dict[str, Any] = {"causal_conv1d_fn": _convolution, "causal_conv1d_forward": _convolution_of_module}
_RECURRENCES: dict[str, Any] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba2_scan_forward": _mamba2_of_module,
}
_STAND_INS = _CONVOLUTIONS | _RECURRENCES | {"mamba2_split_conv1d_scan_combined": _decline}


def has_stand_ins(mixer: nn.Module, *, is_recurrent: bool) -> bool:
    """Whether we have an op for everything in it that looks along the sequence."""
    names = set(inspect.unwrap(type(mixer).forward).__code__.co_names)
    is_plain = all(each.dilation == (1,) for each in mixer.modules() if isinstance(each, nn.Conv1d))
    return is_plain and bool(names & _CONVOLUTIONS.keys()) and (not is_recurrent or bool(names & _RECURRENCES.keys()))


def packed_forward(mixer: nn.Module) -> Callable[..., Any]:
    """Takes the mixer's usual arguments, and each token's position in its document as `seq_idx`."""
    return MethodType(_with_stand_ins(type(mixer).forward), mixer)


@functools.cache
def _with_stand_ins(decorated: Callable[..., Any]) -> Callable[..., Any]:
    stock = inspect.unwrap(decorated)
    # Given the module's name, the compiler would look the functions up there.
    names = {name: value for name, value in stock.__globals__.items() if name != "__name__"} | _STAND_INS
    copy = FunctionType(stock.__code__, names, stock.__name__, stock.__defaults__, stock.__closure__)
    copy.__kwdefaults__ = stock.__kwdefaults__

    def forward(mixer: nn.Module, *args: Any, seq_idx: Tensor, **kwargs: Any) -> Any:
        ranks = getattr(mixer, "context_ranks", None)
        positions = seq_idx if ranks is None else seq_idx.flatten(1)
        return copy(mixer, *args, seq_idx=_Packing(positions, getattr(mixer, "num_k_heads", None), ranks), **kwargs)

    return forward
