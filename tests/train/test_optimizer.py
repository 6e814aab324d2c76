from dataclasses import replace

import pytest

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
    config = replace(config, schedule_steps=8)
    assert [learning_rate(config, step, steps=3) for step in range(1, 10)] == pytest.approx(expected, abs=0.01)


def test_no_warm_up():
    assert learning_rate(OptimizerConfig(lr=1, warmup_steps=0, schedule="wsd"), 1, steps=100) == 1
