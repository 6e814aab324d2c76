"""Inputs for the ops, and the backends that this machine can run them on."""

import contextlib
from typing import NamedTuple

import pytest
import torch

from moe_layer import fused_experts
from moe_layer.core.types import Adapter
from tests import oracle

GPU = torch.cuda.is_available()
HOPPER = GPU and torch.version.hip is None and torch.cuda.get_device_capability() == (9, 0)
TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 6e-3}


class Target(NamedTuple):
    backend: str
    device: str
    dtype: torch.dtype

    @property
    def tolerance(self):
        return TOLERANCE[self.dtype]


def _target(backend, device, dtype, *marks):
    return pytest.param(Target(backend, device, dtype), id=f"{backend}-{device}-{str(dtype)[6:]}", marks=marks)


needs_hopper = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")
needs_interpreter = pytest.mark.skipif(GPU, reason="the interpreter runs only where there is no GPU")
large = pytest.mark.xdist_group("large")  # one at a time, since the tests share a card's memory
TORCH = [_target("torch", "cpu", torch.float64)]
INTERPRETED = [_target("triton", "cpu", torch.float32, needs_interpreter)]
ON_GPU = [
    _target("triton", "cuda", torch.bfloat16, pytest.mark.gpu),
    _target("hopper", "cuda", torch.bfloat16, pytest.mark.gpu, needs_hopper),
]
OTHER_DTYPES = [
    _target("torch", "cpu", torch.float32),
    _target("torch", "cpu", torch.bfloat16),
    _target("triton", "cpu", torch.float16, needs_interpreter),
    _target("torch", "cuda", torch.float64, pytest.mark.gpu),
    _target("triton", "cuda", torch.float32, pytest.mark.gpu),
    _target("triton", "cuda", torch.float16, pytest.mark.gpu),
    _target("hopper", "cuda", torch.float16, pytest.mark.gpu, needs_hopper),
]
every_backend = pytest.mark.parametrize("target", TORCH + INTERPRETED + ON_GPU)
every_kernel = pytest.mark.parametrize("target", INTERPRETED + ON_GPU)
on_gpu = pytest.mark.parametrize("target", ON_GPU)


def make_inputs(target, T=70, H=128, I=128, E=4, K=2, *, bias=False, ids=None, **options):
    """Keyword arguments for `fused_experts`, with pre-activations of about unit size."""

    def random(*shape, std=1.0):
        return torch.empty(shape, device=target.device, dtype=target.dtype).normal_(std=std).requires_grad_()

    def matrices(outputs, inputs):
        return random(E, *((inputs, outputs) if options.get("transposed") else (outputs, inputs)), std=inputs**-0.5)

    if ids is None:
        ids = torch.rand(T, E).argsort(1)[:, :K]
    width = I if options.get("activation") in ("relu2", "gelu", "gelu_tanh") else 2 * I
    wide = torch.promote_types(target.dtype, torch.float32)
    inputs = {
        "x": random(len(ids), H),
        "gate_up_proj": matrices(width, H),
        "down_proj": matrices(H, I),
        "expert_ids": ids.to(target.device),
        "weights": torch.rand(ids.shape, device=target.device, dtype=wide).requires_grad_(),
    }
    if bias:
        inputs |= {"gate_up_bias": random(E, width, std=0.5), "down_bias": random(E, H, std=0.5)}
    return inputs | options


def assert_adapter_matches_merged_weights(target, inputs, rank, train_all=False):
    E, H, transposed = len(inputs["down_proj"]), inputs["x"].shape[1], inputs.get("transposed")
    width, I = inputs["gate_up_proj"][0].numel() // H, inputs["down_proj"][0].numel() // H
    shapes = {"up_a": (rank, H), "up_b": (width, rank), "down_a": (rank, I), "down_b": (H, rank)}
    for name, shape in shapes.items():
        inputs[name] = (torch.randn(E, *shape) * (2 * shape[1]) ** -0.5).to(inputs["x"].detach()).requires_grad_()
    for name in ("gate_up_proj", "down_proj"):
        inputs[name].requires_grad_(train_all)

    def unmerged(up_a, up_b, down_a, down_b, **rest):
        return fused_experts(**rest, adapter=Adapter(up_a, up_b, down_a, down_b))

    def merged(up_a, up_b, down_a, down_b, **rest):
        for name, update in (("gate_up_proj", up_b @ up_a), ("down_proj", down_b @ down_a)):
            rest[name] = rest[name] + (update.mT if transposed else update)
        return oracle.experts(**rest)

    assert_matches_oracle(target, inputs, unmerged, merged)


def ids_with_group_sizes(sizes):
    ids = torch.repeat_interleave(torch.tensor(sizes))
    return ids[torch.randperm(len(ids)), None]


def output_and_gradients(function, inputs, dy):
    trained = {name: value for name, value in inputs.items() if getattr(value, "requires_grad", False)}
    y = function(**inputs)
    gradients = torch.autograd.grad(y, list(trained.values()), dy.to(y.dtype))
    return {"y": y.detach()} | dict(zip(trained, gradients, strict=True))


def in_float64(inputs):
    def widen(value):
        floating = isinstance(value, torch.Tensor) and value.is_floating_point()
        return value.detach().double().requires_grad_(value.requires_grad) if floating else value

    return {name: widen(value) for name, value in inputs.items()}


def assert_close(got, want, tolerance):
    errors = {name: oracle.relative_error(got[name], want[name]) for name in want}
    assert max(errors.values()) <= tolerance, errors


def assert_matches_oracle(target, inputs, function=fused_experts, right=oracle.experts, **extra):
    """Compares the output and every gradient, and returns them."""
    dy = torch.randn(inputs["x"].shape, device=target.device, dtype=target.dtype)
    with poisoned_memory():
        got = output_and_gradients(function, inputs | extra | {"backend": target.backend}, dy)
    assert_close(got, output_and_gradients(right, in_float64(inputs), dy), target.tolerance)
    return got


@contextlib.contextmanager
def poisoned_memory():
    """Every `torch.empty` comes filled with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
