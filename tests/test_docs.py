"""The manual's links lead somewhere, and the layer's page is runnable and complete."""

import dataclasses
import re
from pathlib import Path

import pytest

from moe_layer import MoEConfig

ROOT = Path(__file__).parents[1]
LAYER_PAGE = (ROOT / "docs/layer.md").read_text()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_layers_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", LAYER_PAGE, re.DOTALL):
        exec(example, names)
    assert names["y"].shape == (10, 32)


def test_every_config_field_is_described():
    assert [field.name for field in dataclasses.fields(MoEConfig) if f"`{field.name}`" not in LAYER_PAGE] == []
