"""What each level keeps. That the losses stay the same is in test_fast_path.py."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy

from moe_layer import hf
from moe_layer.step import recompute
from moe_layer.step.recompute import Recompute, sparing_most
from tests.hf.architectures import tiny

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


@pytest.mark.parametrize(
    ("spared", "levels"), [(0, "aaaaaa"), (1, "aaaama"), (3, "amamma"), (4, "amammm"), (9, "mmmmmm")]
)
def test_the_commonest_kind_of_layer_is_spared_first_and_from_its_end(spared, levels):
    assert "".join(level[0] for level in Recompute("all", spared).by_layer("DMAMMD")) == levels


@pytest.mark.parametrize(("level", "room", "spared"), [("all", -1, 0), ("all", 3, 3), ("most", 9, 5), ("none", 9, 0)])
def test_as_many_layers_as_fit_are_spared(level, room, spared):
    assert sparing_most(level, 6, lambda each: each.spared_layers <= room) == (level, spared)


def test_backward_repeats_only_the_layers_that_are_not_spared():
    model, calls = hf.optimize(tiny("qwen3_moe", num_hidden_layers=3).train(), Recompute("most", 1)), []
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    tokens = torch.randint(2, 90, (1, 16))
    model(tokens, labels=tokens).loss.backward()
    assert calls == [0, 1, 2, 1, 0]
