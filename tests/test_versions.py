"""Newer libraries than the tests have seen are let in, and fail by name."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from torch.distributed import distributed_c10d
from transformers import Trainer

from moe_layer.core.private_api import NEWEST_TESTED, PrivateApiError
from moe_layer.hf.trainers.rules import check_overrides
from moe_layer.hf.trainers.trainer import MoETrainer
from moe_layer.parallel.timeouts import all_groups

ROOT = Path(__file__).parents[1]


def test_installing_downgrades_nothing_and_messages_name_the_newest_environment():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    newest = dict(re.findall(r"(\w+)==(\d+\.\d+)", (ROOT / "scripts/versions/newest.txt").read_text()))
    assert newest.items() <= NEWEST_TESTED.items()
    for lines in (project["dependencies"], *project["optional-dependencies"].values()):
        for requirement in map(Requirement, lines):
            assert requirement.name not in newest or "999" in requirement.specifier, requirement


def test_a_private_name_of_torch_that_has_moved_is_reported_with_a_remedy(monkeypatch):
    monkeypatch.delattr(distributed_c10d, "_world")
    with pytest.raises(PrivateApiError, match=r"no attribute '_world'.*pip install \"torch==2\."):
        all_groups()


def test_a_method_that_trainer_no_longer_calls_is_reported(monkeypatch):
    check_overrides(MoETrainer)
    monkeypatch.delattr(Trainer, "_clip_grad_norm")
    with pytest.raises(PrivateApiError, match="Trainer has no _clip_grad_norm"):
        check_overrides(MoETrainer)
