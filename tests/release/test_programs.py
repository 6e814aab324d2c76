"""Programs that were written against the release, and models that it pickled whole, give the release's results."""

import functools
import itertools
import json
from pathlib import Path

import pytest
import torch
import transformers

from moe_layer.nn import old_pickles
from tests.cases import assert_close
from tests.ranks import run_ranks
from tests.release import surface, user_code

ROUNDING = 1e-5  # fp32, summed in another order
PICKLES = ["layer", "lora", "dispatcher", "qwen2_moe", "qwen3_moe_lora", "llama4"]
LOADERS = {"085fb3f": old_pickles.load, "f6b884c": functools.partial(torch.load, weights_only=False)}


@pytest.mark.parametrize(("release", "name"), [*itertools.product(LOADERS, PICKLES), ("f6b884c", "nf4")])
def test_a_model_that_was_pickled_whole_trains_as_it_did(release, name, stored, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its bf16 products round differently on each CPU
    inputs, want = torch.load(f"pickles/{name}.expected.pt")
    versions = json.loads(Path(surface.released(release)["runs"]["fsdp"], "versions.json").read_text())
    if isinstance(inputs, dict) and transformers.__version__ != versions["transformers"]:
        pytest.skip(f"transformers' own classes were pickled by version {versions['transformers']}")
    got = user_code.train_step(LOADERS[release](f"pickles/{name}.pt"), inputs)
    assert got.keys() == want.keys()
    assert_close(got, want, ROUNDING)


def test_adapted_experts_compute_what_they_did(stored):
    operands, want = torch.load("adapted_experts.pt")
    assert_close({"y": user_code.adapted_experts(*operands)}, {"y": want}, ROUNDING)


def test_a_users_own_wire():
    for whole, split, calls in run_ranks(user_code.over_own_wire, 2):
        assert calls > 0
        torch.testing.assert_close(split, whole)
