"""Which norms run on our op. `test_every_architecture.py` checks the gradients of whole models."""

import pytest
import torch
from torch import nn
from transformers.models.gemma4.modeling_gemma4 import Gemma4RMSNorm
from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoeRMSNorm, Qwen3_5MoeRMSNormGated
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeRMSNorm
from transformers.models.zamba2.modeling_zamba2 import Zamba2RMSNormGated

from moe_layer.core.assignments import assigned
from moe_layer.hf.fast.norms import norms_in_compiled, norms_outside


class GroupedRMSNorm(Qwen3MoeRMSNorm):
    def forward(self, x):
        return self.weight * nn.functional.rms_norm(x.unflatten(-1, (2, -1)), (4,), eps=1e-6).flatten(-2)


class EpsOutsideRMSNorm(Qwen3MoeRMSNorm):
    def forward(self, x):
        return self.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + self.variance_epsilon)


class ForeignRMSNorm(Qwen3MoeRMSNorm):
    def forward(self, x):
        return super().forward(x)


GroupedRMSNorm.forward.__module__ = EpsOutsideRMSNorm.forward.__module__ = Qwen3MoeRMSNorm.__module__
UNGATED = [
    (Qwen3MoeRMSNorm(8), True),
    (Qwen3_5MoeRMSNorm(8), True),
    (Gemma4RMSNorm(8, with_scale=False), True),
    (GroupedRMSNorm(8), False),
    (EpsOutsideRMSNorm(8), False),
    (ForeignRMSNorm(8), False),
]
GATED = [(Zamba2RMSNormGated(8, group_size=4), True), (Qwen3_5MoeRMSNormGated(8), False)]  # before and after the norm


def runs_on_our_op(norm, settings, run):
    """Either way, its result and its gradients must stay."""
    inputs = [torch.randn(3, 8, requires_grad=True) for _ in range(1 + ("Gated" in type(norm).__name__))]
    leaves, dy = [*inputs, *map(nn.init.normal_, norm.parameters())], torch.randn(3, 8)
    want = (y := norm(*inputs)), *torch.autograd.grad(y, leaves, dy)
    torch.compiler.reset()
    with assigned(settings), torch.profiler.profile() as profile:
        torch.testing.assert_close((y := run(*inputs), *torch.autograd.grad(y, leaves, dy)), want)
    return any("norm_backward" in event.name for event in profile.events())


@pytest.mark.parametrize(("norm", "is_ours"), UNGATED + GATED, ids=lambda each: type(each).__name__)
def test_among_several_in_a_compiled_layer(norm, is_ours):
    layer = nn.Sequential(norm, nn.LayerNorm(8), nn.LayerNorm(8))
    run = torch.compile(lambda *inputs: norm(*inputs), backend="aot_eager", fullgraph=True)
    assert runs_on_our_op(norm, norms_in_compiled(layer), run) == is_ours


def test_a_lone_norm_is_left_to_the_compiler_unless_it_is_gated():
    assert [bool(norms_in_compiled(nn.Sequential(norm))) for norm, _ in (UNGATED[0], GATED[0])] == [False, True]


@pytest.mark.parametrize(("norm", "is_ours"), UNGATED, ids=lambda each: type(each).__name__)
def test_outside_the_layers(norm, is_ours):
    assert runs_on_our_op(norm, norms_outside(nn.Sequential(norm), []), norm) == is_ours


def test_a_norm_whose_weight_zero_3_has_taken_away_stays_as_it_is():
    assert norms_outside(nn.Sequential(Qwen3MoeRMSNorm(0)), []) == []


def test_within_a_users_own_compilation_the_last_norm_is_the_compilers():
    norm = Qwen3MoeRMSNorm(8)
    run = torch.compile(lambda x: norm(x), backend="aot_eager", fullgraph=True)
    assert not runs_on_our_op(norm, norms_outside(nn.Sequential(norm), []), run)
