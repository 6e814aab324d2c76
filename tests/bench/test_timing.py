import gc

import pytest
import torch

from moe_layer.bench import timing

CPU = torch.device("cpu")


@pytest.fixture
def spend(monkeypatch):
    """Moves a made-up clock on by so many ms."""
    now = [0.0]
    monkeypatch.setattr(timing.time, "perf_counter", lambda: now[0])
    return lambda ms: now.__setitem__(0, now[0] + ms / 1e3)


def test_rounds_alternate_and_leave_out_their_first_step(spend):
    order, costs = [], iter([99, 1, 1, 99, 8, 8, 99, 2, 2])
    contenders = {"a": lambda: (order.append("a"), spend(next(costs))), "b": lambda: (order.append("b"), spend(5))}
    times = timing.interleaved(contenders, CPU, rounds=3, steps=2)
    assert "".join(order) == "aaabbb" * 3
    assert (times["a"].ms, times["a"].spread, times["b"].ms) == pytest.approx((2, 3.5, 5))
    assert gc.isenabled()


def test_a_round_on_a_gpu_starts_when_its_clock_has_settled(spend, monkeypatch):
    monkeypatch.setattr(timing, "synchronize", lambda device: None)
    costs = iter([70, 70, 70, 5, 5])
    assert timing.clock(lambda: spend(next(costs)), torch.device("cuda"), steps=2) == pytest.approx(5)


def test_backward_is_timed_without_its_forward(spend):
    assert timing.clock_backward(lambda: spend(7), lambda _: spend(3), CPU, steps=4) == pytest.approx(3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_are_counted_per_step_in_launch_order(device):
    x = torch.randn(64, device=device)
    kernels = timing.kernel_times(lambda: x.sin().cos().sin(), x.device)
    assert [(kernel.calls, "sin" in kernel.name, kernel.ms > 0) for kernel in kernels] == [
        (2, True, True),
        (1, False, True),
    ]


@pytest.mark.gpu
def test_memory_leaves_out_the_inputs_and_what_is_kept_leaves_out_the_output():
    x = torch.ones(2**18, device="cuda", requires_grad=True)  # 1 MiB
    pull = torch.ones_like(x)
    kept, peak = timing.memory(lambda: (x + 1).sin(), lambda y: torch.autograd.grad(y, x, pull), x.device)
    assert (kept, peak) == (1, 4)  # x + 1; then the output, the cosine and the gradient too


def test_the_environment_lists_only_what_is_installed():
    facts = timing.environment(CPU, "pytest", "no-such-package")
    assert (facts["pytest"], facts["torch"]) == (pytest.__version__, torch.__version__)
    assert "no-such-package" not in timing.describe(facts)
