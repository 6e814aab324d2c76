import pytest
from torch import nn

from moe_layer import MoEConfig, MoELayer
from moe_layer.optim.groups import parameter_groups
from moe_layer.train.schedule import learning_rate
from moe_layer.train.settings.config import OptimizerConfig


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("cosine", [5, 10, 9.4, 7.75, 5.5, 3.25, 1.6, 1, 1]),
        ("wsd", [5, 10, 10, 10, 10, 10, 5.5, 1, 1]),
        ("constant", [5, 10, 10, 10, 10, 10, 10, 10, 10]),
    ],
)
def test_schedules(schedule, expected):
    config = OptimizerConfig(lr=10, schedule=schedule, warmup_steps=2, decay_fraction=0.25)
    assert [learning_rate(config, step, steps=8) for step in range(1, 10)] == pytest.approx(expected, abs=0.01)
    config.schedule_steps = 8
    assert [learning_rate(config, step, steps=3) for step in range(1, 10)] == pytest.approx(expected, abs=0.01)


def test_no_warm_up():
    assert learning_rate(OptimizerConfig(lr=1, warmup_steps=0, schedule="wsd"), 1, steps=100) == 1


def test_only_trainable_matrices_decay():
    moe = MoELayer(MoEConfig(8, 4, 4, 2, expert_bias=True, router_bias=True))
    parts = {"embed": nn.Embedding(5, 8), "norm": nn.RMSNorm(8), "linear": nn.Linear(8, 8), "moe": moe}
    model = nn.ModuleDict(parts | {"frozen": nn.Linear(8, 8).requires_grad_(False)})
    decay = {
        parameter: group["weight_decay"] for group in parameter_groups(model, 0.1) for parameter in group["params"]
    }
    decayed = {name for name, parameter in model.named_parameters() if decay.get(parameter)}
    assert decayed == {"linear.weight", "moe.experts.gate_up_proj", "moe.experts.down_proj"}
    assert set(decay) == {parameter for parameter in model.parameters() if parameter.requires_grad}
