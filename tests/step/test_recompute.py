"""What each level keeps. That the losses stay the same is in test_fast_path.py."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy

from moe_layer.step import recompute

aten = torch.ops.aten


@pytest.mark.parametrize("depth", [16, 2048])
@pytest.mark.parametrize("level", ["experts", "most"])
def test_only_the_lowest_level_keeps_gemms_and_never_an_adapters(level, depth):
    x, weight = torch.empty(4, depth), torch.empty(depth, 512)
    calls = {
        aten.mm.default: (x, weight),
        aten.mm.dtype: (x, weight, x.dtype),
        aten.addmm.default: (weight[0], x, weight),
    }
    for op, arguments in calls.items():
        is_kept = recompute._policy(recompute._KEPT[level], None, op, *arguments) == CheckpointPolicy.MUST_SAVE
        assert is_kept == (level == "experts" and depth == 2048), op
