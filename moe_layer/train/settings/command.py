"""A command line's settings, and which of them the user chose, as against a default or one of our presets."""

import functools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from moe_layer.train.settings.config import DEFAULTS, Config, by_key, changed

# Typing the key on the left puts those on the right back to their defaults, unless they are typed too.
_REPLACES = {
    "model.name": ("model.architecture", "model.config"),
    "model.architecture": ("model.name",),
    "train.steps": ("train.epochs",),
    "train.seq_len": ("train.max_seq_len",),
    "train.activation_checkpointing": ("train.recompute",),
    "data.path": ("data.dataset", "data.subset", "data.mix"),
    "data.dataset": ("data.path", "data.mix"),
    "data.mix": ("data.path", "data.dataset", "data.subset"),
}


@dataclass(frozen=True)
class Preset:
    """One of ours, such as `small` in `model=small`."""

    name: str
    keys: tuple[str, ...] = ()  # that it sets in the section of its group, such as `model.config`


@dataclass(frozen=True)
class Command:
    config: Config  # the defaults, the presets and what was typed, each over the one before
    typed: tuple[str, ...] = ()  # the keys on the command line and in the user's own files
    presets: Mapping[str, Preset] = field(default_factory=dict)  # that were asked for, by group

    def typed_values(self) -> dict[str, Any]:
        return self._values(self.typed)

    def for_a_new_run(self) -> Config:
        return _with_choices(self.config, self.typed_values())

    def over(self, earlier: Config, earlier_presets: Mapping[str, str]) -> Config:
        """A run's own settings, changed only by what was typed.

        Naming a preset that the run already has changes nothing. Another one counts as typing what it stands for:
        `model=small` its architecture and sizes, and not the learning rate that comes with them.
        """
        others = [preset for group, preset in self.presets.items() if earlier_presets.get(group) != preset.name]
        values = self._values((*(key for preset in others for key in preset.keys), *self.typed))
        return _with_choices(earlier, values)

    def _values(self, keys: tuple[str, ...]) -> dict[str, Any]:
        tree = asdict(self.config)
        return {key: functools.reduce(_entry, key.split("."), tree) for key in keys}


def _entry(node: Any, name: str) -> Any:
    """None below a key that was deleted or set to null later on the command line."""
    return node.get(name) if isinstance(node, dict) else None


def _with_choices(config: Config, values: dict[str, Any]) -> Config:
    settings = {setting_of(key): value for key, value in values.items()}
    chosen = [key for key, value in settings.items() if value not in (None, {})]
    # Repeating the name that a run has must not wipe what came with it.
    if settings.get("model.name") == by_key(config)["model.name"]:
        chosen = [key for key in chosen if key != "model.name"]
    replaced = {key for each in chosen for key in _REPLACES.get(each, ()) if key in DEFAULTS} - settings.keys()
    return changed(config, {key: DEFAULTS[key] for key in replaced} | values)


def setting_of(key: str) -> str:
    """`model.config` of `model.config.hidden_size`."""
    return ".".join(key.split(".")[:2])
