"""The head's soft caps, scales and biases, and each token's log-probability, against whole logits in float64."""

import pytest
import torch

from moe_layer import linear_cross_entropy, linear_log_probs
from tests.cases import TOLERANCE
from tests.ops.test_loss import Recorder, problem, skip_if_unsupported, target  # noqa: F401  (a fixture)
from tests.oracle import relative_error

FORMS = {
    "plain": {},
    "scaled": {"scale": 0.25},
    "capped": {"scale": 1.5, "softcap": 2.0},
}


def oracle(hidden, weight, bias, labels, scale=1.0, softcap=None, temperature=1.0):
    logits = (hidden @ weight.T + bias) * scale
    logits = (logits if softcap is None else softcap * torch.tanh(logits / softcap)) / temperature
    log_probs, real = logits - logits.logsumexp(1, keepdim=True), labels != -100
    picked = log_probs[torch.arange(len(labels)), labels.clamp(min=0)]
    return (
        picked * real,
        -(log_probs.exp() * log_probs).sum(1) * real,
        logits.argmax(1) == labels,
        logits.mean(1) * real,
    )


def operands(device, dtype=torch.float32, *, frozen=False):
    hidden, weight, labels = problem(T=40, device=device, dtype=dtype)
    labels[2:12:2] = (hidden[2:12:2] @ weight.T).argmax(1)
    bias = (torch.randn(len(weight), device=device) / 8).to(dtype)
    ours = [hidden, weight.requires_grad_(not frozen), bias.requires_grad_(not frozen)]
    return ours, [each.detach().double().requires_grad_(each.requires_grad) for each in ours], labels


def assert_same_gradients(loss, ours, want, wide):
    got, wanted = (
        torch.autograd.grad(of, [t for t in by if t.requires_grad]) for of, by in ((loss, ours), (want, wide))
    )
    for mine, right in zip((loss, *got), (want, *wanted), strict=True):
        assert relative_error(mine, right) < TOLERANCE[ours[0].dtype]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_loss_takes_a_bias_a_scale_and_a_soft_cap(target, form):  # noqa: F811
    (hidden, weight, bias), wide, labels = operands(target[0])
    loss = linear_cross_entropy(hidden, weight, labels, bias=bias, reduction="sum", backend=target[1], **form)
    assert_same_gradients(loss, [hidden, weight, bias], -oracle(*wide, labels, **form)[0].sum(), wide)


@pytest.mark.parametrize(("frozen", "entropy_weight"), [(True, 0), (True, 0.7), (False, 0), (False, 0.7)])
@pytest.mark.parametrize("form", ["plain", "capped"])
def test_each_token_has_its_own_scores_and_its_own_gradient(target, form, frozen, entropy_weight):  # noqa: F811
    (hidden, weight, bias), wide, labels = operands(target[0], frozen=frozen)
    options = {"temperature": 0.8, **FORMS[form]}
    got = linear_log_probs(hidden, weight, labels, bias=bias, with_stats=True, backend=target[1], **options)
    want = oracle(*wide, labels, **options)
    assert got.is_top1.any()
    assert got.is_top1.equal(want[2])
    assert max(relative_error(got[each], want[each]) for each in (0, 1, 3)) < 1e-5
    advantages = torch.rand_like(got.log_probs) - 0.3

    def objective(scores):
        return (scores[0] * advantages).sum() + (
            entropy_weight * (scores[1] * advantages).sum() if entropy_weight else 0
        )

    assert_same_gradients(objective(got), [hidden, weight, bias], objective(want), wide)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sixteen_bits_survive_a_loss_scale(target, dtype):  # noqa: F811
    skip_if_unsupported(target, dtype)
    (hidden, weight, bias), wide, labels = operands(target[0], dtype)
    got = linear_log_probs(hidden, weight, labels, bias=bias, backend=target[1])
    assert_same_gradients(got.mean() * 4096, [hidden, weight, bias], oracle(*wide, labels)[0].mean() * 4096, wide)


def test_of_equal_logits_the_first_is_the_top(target):  # noqa: F811
    ones, labels = torch.ones(3, 8, device=target[0]), torch.arange(3, device=target[0])
    assert linear_log_probs(ones, ones, labels, with_stats=True, backend=target[1]).is_top1.tolist() == [1, 0, 0]


@pytest.mark.parametrize("kind", ["loss", "log_probs"])
def test_tokens_outside_the_loss_cost_no_gemm(kind):
    (hidden, weight, _), (*wide, bias), labels = operands("cpu", frozen=True)
    labels[6:] = -100
    count = int((labels != -100).sum())
    with Recorder() as recorder:
        if kind == "loss":
            loss = linear_cross_entropy(hidden, weight, labels, reduction="sum", max_targets=count)
        else:
            loss = -linear_log_probs(hidden, weight, labels).sum()
    assert recorder.flops == 2 * 2 * count * weight.numel()
    assert_same_gradients(loss, [hidden], -oracle(*wide, bias * 0, labels)[0].sum(), wide)


def test_no_target_gives_zeros_and_a_zero_gradient():
    hidden, weight, labels = problem()
    scores = linear_log_probs(hidden, weight, torch.full_like(labels, -100))
    scores.sum().backward()
    assert not scores.any()
    assert not hidden.grad.any()
    assert not weight.grad.any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_targets": 2}, "max_targets must be at least the 16 targets"),
        ({"temperature": 0}, "temperature must be a positive number"),
        ({"softcap": -1.0}, "softcap must be a positive number"),
        ({"bias": torch.ones(3)}, "bias"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        linear_log_probs(*problem(), **options)
