"""Every name, argument, setting and flag that the last release documented is still there."""

import importlib.util
from dataclasses import asdict
from pathlib import Path

import pytest

from moe_layer.train.run.name import folder_of
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.command import Command
from moe_layer.train.settings.config import Config, changed
from tests.release import commands, surface

RELEASED = surface.released()
ROOT = Path(__file__).parents[2]
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def broken_calls(released, today):
    """What a caller could pass to the released signature, and no longer can with the same meaning."""
    names = [name for name, *_ in today]
    for position, (name, kind, default) in enumerate(released):
        if name not in names:
            yield f"{name} is gone"
            continue
        _, new_kind, new_default = today[names.index(name)]
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind in POSITIONAL and names.index(name) != position):
            yield f"{name} has moved"
        if default not in (None, new_default):
            yield f"{name} defaults to {new_default}, not {default}"
    for name, kind, default in today:
        if name not in [each for each, *_ in released] and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new, and required"


def test_every_name_takes_the_same_calls():
    names = [name for name in RELEASED["names"] if "deepspeed" not in name or importlib.util.find_spec("deepspeed")]
    today = {name: surface.parameters(name) or [] for name in names}
    faults = {fault for name in names for fault in broken_calls(RELEASED["names"][name] or [], today[name])}
    assert faults <= {"dispatch defaults to None, not 'counted'"}  # None is counted, until the fast path chooses


def test_every_setting_and_preset_is_there():
    today = asdict(Config())
    assert [key for key in RELEASED["config_keys"] if key.split(".")[1] not in today[key.split(".")[0]]] == []
    assert [preset for preset in RELEASED["presets"] if not (ROOT / "conf" / preset).is_file()] == []


@pytest.mark.parametrize("command", RELEASED["options"])
def test_every_flag_takes_the_same_values(command):
    today, released = surface.options(command), RELEASED["options"][command]
    assert released.keys() - today.keys() == set()
    for flag, option in released.items():
        assert today[flag]["nargs"] == option["nargs"], flag
        assert today[flag]["choices"] is None or set(today[flag]["choices"]) >= set(option["choices"]), flag
    assert [flag for flag in today if today[flag]["required"] and not released.get(flag, {}).get("required")] == []


@pytest.mark.parametrize("line", RELEASED["folders"])
def test_the_same_command_finds_its_released_run_and_no_other(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = parse(line.split())

    def folder_with(values):
        return folder_of(Command(changed(command.config, values), (*command.typed, *values), command.presets))

    for release in commands.RUNS:
        if name := surface.released(release)["folders"].get(line):
            Path(name).mkdir(parents=True)
            assert folder_of(command) == Path(name)
            assert folder_with({"checkpoint.allow_changes": ["data"], "checkpoint.keep_every": 5}) == Path(name)
            for other in ({"train.epochs": 2.0}, {"train.seed": 7}, {"optimizer.name": "muon"}):
                assert not folder_with(other).exists()
            Path(name).rmdir()
