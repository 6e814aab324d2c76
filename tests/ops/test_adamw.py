"""The kernel and its torch twin, against torch's own AdamW in float64."""

import math

import pytest
import torch

from moe_layer.core.remainders import REMAINDER_DTYPES, join_remainder
from moe_layer.ops.adamw import Shard, adamw_, pack_moments, unpack_moments
from tests.oracle import relative_error

OPTIONS = {"lr": 0.01, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
GPU = torch.cuda.is_available()
RUNS = ["torch", pytest.param("triton", marks=[pytest.mark.gpu] if GPU else [])]
DEVICE = "cuda" if GPU else "cpu"


def new_shard(weight, lean, starts=(0,)):
    moments = [torch.zeros_like(weight, dtype=dtype) for dtype in ([torch.int16] if lean else [torch.float32] * 2)]
    remainder = torch.zeros_like(weight, dtype=REMAINDER_DTYPES[weight.dtype]) if weight.itemsize == 2 else None
    state = tuple(moments), torch.zeros((), device=DEVICE), remainder, torch.tensor(starts, device=DEVICE)
    return Shard(weight.clone(), torch.zeros_like(weight), *state)


def step(shards, grads, backend, scale=1.0, **options):
    for shard, grad in zip(shards, grads, strict=True):
        shard.grad.copy_(grad)
    adamw_(shards, torch.tensor(scale, device=DEVICE), **OPTIONS | options, backend=backend)


def beside_torch(shards, gradients, backend, scale=1.0, **options):
    """Runs both on each step's gradients, and returns how far ours moved each weight, and how far torch did."""
    starts = [shard.weight.double() for shard in shards]
    exact = [start.clone() for start in starts]
    optimizer = torch.optim.AdamW(exact, **OPTIONS | options)
    for grads in gradients:
        step(shards, grads, backend, scale, **options)
        for weight, grad in zip(exact, grads, strict=True):
            weight.grad = grad.double() * scale
        optimizer.step()
    start = torch.cat([each.flatten() for each in starts])
    return [torch.cat([each.flatten() for each in ends]) - start for ends in ([s.weight for s in shards], exact)]


@pytest.mark.parametrize("backend", RUNS)
def test_fp32_moments_follow_torch(backend):
    shards = [
        new_shard(torch.randn(shape, device=DEVICE), lean=False) for shape in [(3, 7, 101), (1,), (0, 4), (4096,)]
    ]
    gradients = [[1e-7 * torch.randn_like(shard.weight) for shard in shards] for _ in range(5)]  # so that eps counts
    assert relative_error(*beside_torch(shards, gradients, backend, scale=0.3)) < 2e-5
    assert [float(shard.step) for shard in shards] == [5] * 4


@pytest.mark.parametrize("backend", RUNS)
@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.95, 0.999)])
def test_packed_moments_follow_torch_at_every_magnitude(backend, betas):
    size = torch.logspace(-12, 2, 2000, device=DEVICE)
    shards, drift = [new_shard(torch.zeros_like(size), lean=True)], 0.3 * torch.randn_like(size)
    gradients = [[size * (drift + torch.randn_like(size))] for _ in range(40)]
    got, want = beside_torch(shards, gradients, backend, betas=betas, eps=1e-14)
    for ours, exact in zip(got.chunk(4), want.chunk(4), strict=True):
        assert relative_error(ours, exact) < 0.15
        assert float(ours.double() @ exact / (exact @ exact)) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("backend", RUNS)
def test_changes_far_below_one_code_are_kept_on_average(backend):
    shard = new_shard(torch.zeros(20000, device=DEVICE), lean=True)
    start = torch.full_like(shard.weight, -0.3), torch.ones_like(shard.weight)
    shard.moments[0].copy_(pack_moments(*start, torch.randint(2**32, (20000,), device=DEVICE)))
    for _ in range(10):
        step([shard], [torch.zeros_like(shard.weight)], backend, betas=(0.99, 0.999))
    mean, square = unpack_moments(*shard.moments)
    assert float(mean.mean()) == pytest.approx(-0.3 * 0.99**10, rel=0.005)
    assert 1 - float(square.mean()) == pytest.approx(1 - 0.999**10, rel=0.1)


@pytest.mark.parametrize("backend", RUNS)
def test_rounding_depends_on_the_elements_number_and_the_step_alone(backend):
    grad = torch.randn(3000, device=DEVICE)
    shards = [new_shard(torch.zeros_like(grad), lean=True, starts=starts) for starts in ([1], [1, 1501], [2], [1])]
    shards[3].step.fill_(7)
    step(shards, [grad] * 4, backend)
    assert [torch.equal(shards[0].moments[0], shard.moments[0]) for shard in shards[1:]] == [True, False, False]


@pytest.mark.parametrize("backend", RUNS)
@pytest.mark.parametrize("lean", [False, True])
def test_a_scale_of_nan_changes_nothing_and_extreme_gradients_stay_finite(backend, lean):
    grad = torch.tensor([0, 1e-40, -1e-20, 1e6, -1e18], device=DEVICE)
    shard = new_shard(torch.ones_like(grad), lean)
    for _ in range(2):
        step([shard], [grad], backend, weight_decay=0.0)
    assert shard.weight[:3].tolist() == [1, 1, 1]
    assert 0.97 < shard.weight[3] < 1 < shard.weight[4] < 1.03
    before = [tensor.clone() for tensor in (shard.weight, shard.step, *shard.moments)]
    step([shard], [grad], backend, scale=math.nan)
    assert all(map(torch.equal, before, (shard.weight, shard.step, *shard.moments)))


def test_every_code_comes_back_from_its_values():
    codes = torch.arange(-63 * 512, 64 * 512).short()
    again = pack_moments(*unpack_moments(codes), torch.randint(2**32, codes.shape))
    assert (again != codes).sum() <= 1  # rounding in fp32 leaves a chance of one in 2¹⁶ for some codes


def test_the_kernel_and_its_twin_round_alike():
    grad = torch.randn(3, 2100, device=DEVICE)
    ours, twin = (new_shard(torch.zeros_like(grad), lean=True, starts=[5, 2**32 - 9, 2**40]) for _ in range(2))
    step([ours], [grad], "triton")
    step([twin], [grad], "torch")
    assert (ours.moments[0] != twin.moments[0]).float().mean() < 0.001


@pytest.mark.parametrize("backend", RUNS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_weight_trains_as_an_fp32_one(backend, dtype):
    start, grad = torch.randn(2, 3000, device=DEVICE).to(dtype)
    narrow, wide = new_shard(start, lean=False), new_shard(start.float(), lean=False)
    for _ in range(8):
        step([narrow], [grad], backend, lr=2e-4)
        step([wide], [grad], backend, lr=2e-4)
    torch.testing.assert_close(join_remainder(narrow.weight, narrow.remainder), wide.weight, rtol=3e-7, atol=0)
    assert (narrow.weight != wide.weight.to(dtype)).sum() <= 1  # a tie may go either way
    narrow.weight.zero_()  # as pruning does
    step([narrow], [grad], backend, lr=0.0)
    assert narrow.weight.abs().max() < 0.002
