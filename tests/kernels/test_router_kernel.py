"""The fused router against its torch twin in float64, which the layer's tests check against the oracle."""

import pytest
import torch

from moe_layer.core.types import ChoiceRule
from moe_layer.ops.routing import choose
from tests.cases import INTERPRETED, ON_GPU, assert_close, poisoned_memory

PLAIN = ChoiceRule(3, False, False, False, 1.0, 1, 1, True)
RULES = {
    "softmax": PLAIN,
    "renormalised": PLAIN._replace(normalize=True, scale=2.5, skip_padding=False),
    "sigmoid": PLAIN._replace(sigmoid=True, top_k=1),
    "groups": PLAIN._replace(sigmoid=True, choose_on_scores=True, normalize=True, num_groups=4, top_groups=2),
    "groups-of-one": PLAIN._replace(choose_on_scores=True, num_groups=12, top_groups=3),
}
pytestmark = pytest.mark.parametrize("target", INTERPRETED + ON_GPU[:1])


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
@pytest.mark.parametrize(("segments", "masked"), [(1, False), (3, True)])
def test_results_and_gradient(target, rule, segments, masked):
    logits = 2 * torch.randn(210, 12, device=target.device)
    bias = torch.randn(12, device=target.device) / 10 if rule.choose_on_scores else None
    mask = torch.rand(210, device=target.device) < 0.7 if masked else None

    def run(logits, backend):
        choice = choose(logits.requires_grad_(), rule, bias, mask, segments, backend=backend)
        torch.manual_seed(1)
        smooth = (choice.weights, choice.probability, choice.squared_logsumexp / 10)
        sum((value * torch.randn(value.shape).to(value)).sum() for value in smooth).backward()
        return choice._asdict() | {"gradient": logits.grad}

    with poisoned_memory():
        got = run(logits.clone(), target.backend)
    assert_close(got, run(logits.double(), "torch"), 2e-6)


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_ties_and_non_finite_logits_choose_as_the_twin_does(target, rule):
    logits = torch.zeros(4, 12, device=target.device)
    logits[1], logits[2], logits[3, 5] = torch.nan, -torch.inf, torch.nan
    bias = logits.new_zeros(12) if rule.choose_on_scores else None
    got, want = (choose(logits, rule, bias, None, 1, backend=backend) for backend in (target.backend, "torch"))
    assert torch.equal(got.expert_ids, want.expert_ids)
    assert torch.equal(got.weights[[0, 1, 3]].isnan(), want.weights[[0, 1, 3]].isnan())
