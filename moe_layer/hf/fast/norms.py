"""Runs RMS norms on our op where that is quicker. Each is known by what it computes, so no family needs an entry."""

import copy
import inspect
from collections.abc import Callable, Iterable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from moe_layer.core.assignments import Assignment
from moe_layer.ops.norm import rms_norm, with_norm_backward
from moe_layer.step.activations import norms_its_results

_EPS_NAMES = ("variance_epsilon", "eps")
_OFFSETS = (0.0, 1.0)
_TRIAL_WIDTH = 16  # for a norm that has no weight


class _Form(NamedTuple):
    eps: float
    offset: float  # what the family adds to the weight
    group: int | None
    is_gated: bool


def norms_in_compiled(layer: nn.Module) -> list[Assignment]:
    """The compiler does well on a lone norm, but takes many passes for the backward of a gated one or of several."""
    return _settings(layer.modules(), _with_our_backward, lambda form: form.is_gated or norms_its_results(layer))


def norms_outside(model: nn.Module, layers: list[nn.Module]) -> list[Assignment]:
    """Nothing compiles these, such as the last one, and transformers' code makes a dozen passes in fp32."""
    inside = {part for layer in layers for part in layer.modules()}
    outside = (part for part in model.modules() if part not in inside)
    return _settings(outside, _on_our_op, lambda form: not form.is_gated and form.group is None)


def _settings(modules: Iterable[nn.Module], forward: Any, is_wanted: Callable[[_Form], bool]) -> list[Assignment]:
    settings: list[Assignment] = []
    for norm in modules:
        # Other libraries' norms have kernels of their own, which a trial on the CPU could not run.
        is_stock = "RMSNorm" in type(norm).__name__ and norm.forward.__module__.startswith("transformers.")
        if is_stock and (form := _form_of(norm)) is not None and is_wanted(form):
            settings += [(norm, "moe_form", form), (norm, "forward", MethodType(forward, norm))]
    return settings


def _with_our_backward(norm: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    y = type(norm).forward(norm, x) if gate is None else type(norm).forward(norm, x, gate)
    if not (torch.compiler.is_compiling() and y.requires_grad):
        return y
    x = x if gate is None else x.to(gate.dtype)  # a recurrence's result may come in fp32
    return with_norm_backward(y, x, gate, _gain_of(norm), norm.moe_form.eps, norm.moe_form.group)


def _on_our_op(norm: Any, x: Tensor) -> Tensor:
    # Given two dtypes, families differ in which of them the result has.
    if torch.compiler.is_compiling() or getattr(norm, "weight", x).dtype != x.dtype:
        return type(norm).forward(norm, x)
    return rms_norm(x, _gain_of(norm), norm.moe_form.eps)


def _gain_of(norm: Any) -> Tensor | None:
    return norm.weight.float() + norm.moe_form.offset if norm.moe_form.offset else getattr(norm, "weight", None)


def _form_of(norm: nn.Module) -> _Form | None:
    """None unless a trial shows that it computes what our op does."""
    eps = next((each for name in _EPS_NAMES if isinstance(each := getattr(norm, name, None), float)), None)
    weights, others = dict(norm.named_parameters()), list(inspect.signature(norm.forward).parameters)[1:]
    is_plain = weights.keys() <= {"weight"} and all(each.ndim == 1 and len(each) for each in weights.values())
    if eps is None or not is_plain or others not in ([], ["gate"]) or "forward" in vars(norm):
        return None
    width, group = len(weights.get("weight", range(_TRIAL_WIDTH))), getattr(norm, "group_size", None)
    x, gate, weight = torch.arange(3 * width, dtype=torch.float32, device="cpu").sin().view(3, 1, width)
    x, trial = x * eps**0.5, copy.copy(norm)  # so small that eps matters
    trial._parameters = norm._parameters | dict.fromkeys(weights, weight[0])  # type: ignore[operator]
    got, inputs = (trial.forward(x, gate), x * F.silu(gate)) if others else (trial.forward(x), x)
    normed = F.rms_norm(inputs.view(-1, group or width), (group or width,), None, eps).view(1, width)
    offsets = (each for each in _OFFSETS if got.allclose(normed * (weight + each if weights else 1), atol=1e-5))
    return next((_Form(eps, offset, group, bool(others)) for offset in offsets), None)
