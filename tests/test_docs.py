"""The manual's links lead somewhere, and the layer's page is runnable and complete."""

import dataclasses
import re
from pathlib import Path

import pytest

from moe_layer import MoEConfig

ROOT = Path(__file__).parents[1]
LAYER_PAGE = (ROOT / "docs/layer.md").read_text()
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@every_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@every_page
def test_links_lead_to_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#([^)]+)", page.read_text()):
        headings = re.findall(r"^#+ (.*)", (page.parent / target if target else page).read_text(), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@every_page
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"\b(?:moe_layer|tests|scripts|examples)/[\w/]+\.(?:py|sh)", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_layers_examples_run():
    names = {}
    for example in re.findall(r"```python\n(.*?)```", LAYER_PAGE, re.DOTALL):
        exec(example, names)
    assert names["y"].shape == (10, 32)


def test_every_config_field_is_described():
    assert [field.name for field in dataclasses.fields(MoEConfig) if f"`{field.name}`" not in LAYER_PAGE] == []
