"""The YAML files that settings come from: our presets, and the user's own."""

import codecs
import os
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import OmegaConf

from moe_layer.train.settings.command import setting_of
from moe_layer.train.settings.config import DEFAULTS, flatten

_PACKAGE = Path(__file__).resolve().parents[2]
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout


@dataclass(frozen=True)
class ConfigFile:
    name: str  # such as "model/small"
    keys: tuple[str, ...]  # of the settings that it has values for
    is_users: bool
    is_primary: bool
    is_choice: bool  # of a group, as against a file that another includes


def presets() -> list[str]:
    return sorted(file.stem for file in (CONF / "model").glob("*.yaml"))


def files_in_use() -> list[ConfigFile]:
    """Those that Hydra composed the config from. Call it inside `hydra.main`."""
    loader, run = GlobalHydra.instance().config_loader(), HydraConfig.get()
    files = []
    for entry in loader.compute_defaults_list(run.job.config_name, list(run.overrides.task), RunMode.RUN).defaults:
        source = next(each for each in loader.get_sources() if each.is_config(entry.config_path))
        if source.provider in ("hydra", "schema"):
            continue
        tree = cast(dict, OmegaConf.to_container(source.load_config(entry.config_path).config))
        keys = {setting_of(key): None for key in flatten(tree, f"{entry.package}." if entry.package else "")}
        group, _, option = entry.config_path.rpartition("/")
        is_users, is_choice = Path(source.path) != CONF, run.runtime.choices.get(group) == option
        known = tuple(key for key in keys if key in DEFAULTS)
        files.append(ConfigFile(entry.config_path, known, is_users, entry.primary, is_choice))
    return files


class UserFolders(AbstractContextManager["UserFolders"]):
    """Copies of --config-path and --config-dir as Hydra needs them: with files that end in .yaml, and have no BOM."""

    def __init__(self, config_path: str | None, config_dir: str | None, config_name: str | None) -> None:
        self._scratch = TemporaryDirectory()
        self._originals: dict[Path, str] = {}
        self.flags = []
        if config_name is not None:
            stem, suffix = os.path.splitext(config_name)
            self.flags.append(f"--config-name={stem if _is_yaml(suffix) else config_name}")
        for flag, folder in (("config-path", config_path), ("config-dir", config_dir)):
            if folder is not None:
                self.flags.append(f"--{flag}={self._copy_of(folder, flag)}")

    def __exit__(self, *error: Any) -> None:
        self._scratch.cleanup()

    def has_preset(self, group: str, name: str) -> bool:
        return any((copy / group / f"{name}.yaml").is_file() for copy in self._originals)

    def as_named(self, message: str) -> str:
        """With the user's folders in the place of the copies."""
        for copy, original in self._originals.items():
            message = message.replace(str(copy), original)
        return message

    def _copy_of(self, folder: str, name: str) -> Path | str:
        if (original := Path(folder).expanduser().resolve()) == CONF:
            return CONF
        if not original.is_dir():
            return folder  # It may be a package's, and otherwise Hydra says that it is missing.
        copy = Path(self._scratch.name, name)
        _copy_configs(original, copy)
        self._originals[copy] = folder
        return copy


def _is_yaml(suffix: str) -> bool:
    return suffix.lower() in (".yaml", ".yml")


def _copy_configs(folder: Path, copy: Path) -> None:
    """Copies the primary configs and the groups' files. Deeper folders, which may be huge, become links."""
    copy.mkdir()
    for path in (*folder.glob("*"), *folder.glob("*/*")):
        target = copy / path.relative_to(folder)
        if path.is_dir() and path.parent == folder:
            target.mkdir()
        elif path.is_dir():
            target.symlink_to(path)
        elif _is_yaml(path.suffix) and os.access(path, os.R_OK):
            is_hidden = path.suffix != ".yaml" and path.with_suffix(".yaml").exists()
            if not is_hidden:
                target.with_suffix(".yaml").write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
