"""Our RMS norms, against autograd through torch's own norm in float64."""

import functools

import pytest
import torch
import torch.nn.functional as F

from moe_layer.core.backends import resolve_backend
from moe_layer.ops import norm
from tests.cases import INTERPRETED, ON_GPU, TORCH, assert_close, in_float64, output_and_gradients, poisoned_memory

EPS = 0.1  # so large that leaving it out would show
every_implementation = pytest.mark.parametrize("target", TORCH + INTERPRETED + ON_GPU[:1])


def stock(x, gain=None, gate=None, group=None):
    groups = (x if gate is None else x * F.silu(gate)).unflatten(-1, (-1, group or x.shape[-1]))
    return F.rms_norm(groups, groups.shape[-1:], None, EPS).flatten(-2) * (1 if gain is None else gain)


def ours(x, gain=None, gate=None, group=None):
    if gate is None:
        return norm.rms_norm(x, gain, EPS)
    return norm.with_norm_backward(stock(x, gain, gate, group), x, gate, gain, EPS, group)


def assert_like_stock(target, inputs, monkeypatch):
    monkeypatch.setattr(norm, "resolve_backend", lambda _, *where: resolve_backend(target.backend, *where))
    monkeypatch.setattr(norm, "_PROGRAMS", norm._PROGRAMS if target.device == "cuda" else 3)
    dy = torch.randn_like(inputs["x"])
    with poisoned_memory():
        got = output_and_gradients(ours, inputs, dy)
    assert_close(got, output_and_gradients(stock, in_float64(inputs), dy), target.tolerance)


def random(target):
    return functools.partial(torch.randn, device=target.device, dtype=target.dtype)


@every_implementation
@pytest.mark.parametrize(("rows", "width"), [(1, 16), (700, 72), (9, 2816), (5, 9000)])
def test_the_result_and_both_gradients(target, rows, width, monkeypatch):
    rows *= 301 if target.device == "cuda" and rows > 1 else 1  # so that each program takes several turns
    x, gain = random(target)(rows, width), random(target)(width)
    assert_like_stock(target, {"x": x.requires_grad_(), "gain": gain.requires_grad_()}, monkeypatch)


@every_implementation
@pytest.mark.parametrize("has_gain", [False, True])
def test_transposed_heads_with_no_gain_to_train(target, has_gain, monkeypatch):
    x = random(target)(2, 35, 3, 128).transpose(1, 2).requires_grad_()
    assert_like_stock(target, {"x": x, "gain": random(target)(128) if has_gain else None}, monkeypatch)


@every_implementation
@pytest.mark.parametrize("group", [None, 24])
def test_a_gate_that_is_a_slice_of_a_projection(target, group, monkeypatch):
    x, gain, gate = random(target)(2, 350, 48), random(target)(48), random(target)(2, 350, 100)[..., 7:55]
    inputs = {name: each.requires_grad_() for name, each in {"x": x, "gain": gain, "gate": gate}.items()}
    assert_like_stock(target, inputs | {"group": group}, monkeypatch)
