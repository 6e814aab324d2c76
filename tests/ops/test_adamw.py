"""The kernel and its torch twin, against torch's own AdamW in float64."""

import math

import pytest
import torch

from moe_layer.ops.adamw import Slot, adamw_, pack_moments, unpack_moments
from tests.oracle import relative_error

OPTIONS = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
GPU = torch.cuda.is_available()
RUNS = ["torch", pytest.param("triton", marks=[pytest.mark.gpu] if GPU else [])]
DEVICE = "cuda" if GPU else "cpu"


def new_slot(weight, lean, seed=0):
    moments = [torch.zeros_like(weight, dtype=torch.int16)] if lean else [torch.zeros_like(weight) for _ in range(2)]
    return Slot(weight.clone(), torch.zeros_like(weight), tuple(moments), weight.new_zeros(()), seed)


def step(slots, grads, backend, scale=1.0, **options):
    for slot, grad in zip(slots, grads, strict=True):
        slot.grad.copy_(grad)
    adamw_(slots, torch.tensor(scale, device=DEVICE), **OPTIONS | options, backend=backend)


def beside_torch(slots, gradients, backend, scale=1.0, **options):
    """Runs both on each step's gradients, and returns how far ours moved each weight, and how far torch did."""
    starts = [slot.weight.double() for slot in slots]
    exact = [start.clone() for start in starts]
    optimizer = torch.optim.AdamW(exact, **OPTIONS | options)
    for grads in gradients:
        step(slots, grads, backend, scale, **options)
        for weight, grad in zip(exact, grads, strict=True):
            weight.grad = grad.double() * scale
        optimizer.step()
    start = torch.cat([each.flatten() for each in starts])
    return [torch.cat([each.flatten() for each in ends]) - start for ends in ([s.weight for s in slots], exact)]


@pytest.mark.parametrize("backend", RUNS)
def test_fp32_moments_follow_torch(backend):
    slots = [new_slot(torch.randn(shape, device=DEVICE), lean=False) for shape in [(3, 7, 101), (1,), (0, 4), (4096,)]]
    gradients = [[1e-7 * torch.randn_like(slot.weight) for slot in slots] for _ in range(5)]  # so that eps counts
    assert relative_error(*beside_torch(slots, gradients, backend, scale=0.3)) < 2e-5
    assert [float(slot.step) for slot in slots] == [5] * 4


@pytest.mark.parametrize("backend", RUNS)
@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.95, 0.999)])
def test_packed_moments_follow_torch_at_every_magnitude(backend, betas):
    size = torch.logspace(-12, 2, 2000, device=DEVICE)
    slots, drift = [new_slot(torch.zeros_like(size), lean=True)], 0.3 * torch.randn_like(size)
    gradients = [[size * (drift + torch.randn_like(size))] for _ in range(40)]
    got, want = beside_torch(slots, gradients, backend, betas=betas, eps=1e-14)
    for ours, exact in zip(got.chunk(4), want.chunk(4), strict=True):
        assert relative_error(ours, exact) < 0.15
        assert float(ours.double() @ exact / (exact @ exact)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("backend", RUNS)
def test_changes_far_below_one_code_are_kept_on_average(backend):
    slot = new_slot(torch.zeros(20000, device=DEVICE), lean=True)
    start = torch.full_like(slot.weight, -0.3), torch.ones_like(slot.weight)
    slot.moments[0].copy_(pack_moments(*start, torch.Generator(DEVICE).manual_seed(0)))
    for _ in range(10):
        step([slot], [torch.zeros_like(slot.weight)], backend, betas=(0.99, 0.999))
    mean, square = unpack_moments(*slot.moments)
    assert float(mean.mean()) == pytest.approx(-0.3 * 0.99**10, rel=0.005)
    assert 1 - float(square.mean()) == pytest.approx(1 - 0.999**10, rel=0.1)


@pytest.mark.parametrize("backend", RUNS)
def test_rounding_depends_on_the_seed_and_the_step_alone(backend):
    grad = torch.randn(3000, device=DEVICE)
    slots = [new_slot(torch.zeros_like(grad), lean=True, seed=seed) for seed in (1, 1, 2, 1)]
    slots[3].step.fill_(7)
    step(slots, [grad] * 4, backend)
    assert [torch.equal(slots[0].moments[0], slot.moments[0]) for slot in slots[1:]] == [True, False, False]


@pytest.mark.parametrize("backend", RUNS)
@pytest.mark.parametrize("lean", [False, True])
def test_a_scale_of_nan_changes_nothing_and_extreme_gradients_stay_finite(backend, lean):
    grad = torch.tensor([0, 1e-40, -1e-20, 1e6, -1e18], device=DEVICE)
    slot = new_slot(torch.ones_like(grad), lean)
    for _ in range(2):
        step([slot], [grad], backend, weight_decay=0.0)
    assert slot.weight[:3].tolist() == [1, 1, 1]
    assert 0.97 < slot.weight[3] < 1 < slot.weight[4] < 1.03
    before = [tensor.clone() for tensor in (slot.weight, slot.step, *slot.moments)]
    step([slot], [grad], backend, scale=math.nan)
    assert all(map(torch.equal, before, (slot.weight, slot.step, *slot.moments)))


def test_every_code_comes_back_from_its_values():
    codes = torch.arange(-63 * 512, 64 * 512).short()
    again = pack_moments(*unpack_moments(codes), torch.Generator().manual_seed(0))
    assert (again != codes).sum() <= 1  # rounding in fp32 leaves a chance of a few in a million
