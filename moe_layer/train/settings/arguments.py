"""From the command line to a `Command`, through Hydra."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from moe_layer.train.errors import JobError
from moe_layer.train.settings.checks import no_such_setting
from moe_layer.train.settings.command import Command, Preset
from moe_layer.train.settings.config import DEFAULTS, Config, config_from
from moe_layer.train.settings.files import CONF, ConfigFile, UserFolders, files_in_use, presets
from moe_layer.train.settings.values import for_hydra, is_in_a_dict, literal

# Hydra would give each rank a folder and a log under outputs/. The job has one folder, run.dir. These are not in
# conf/config.yaml because --config-path replaces that file.
_NO_OUTPUT = ("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none")


def _schema() -> DictConfig:
    """OmegaConf would refuse to merge anything into the nodes of frozen dataclasses."""
    schema = OmegaConf.structured(Config)
    for node in (schema, *(schema[section.name] for section in fields(Config))):
        OmegaConf.set_readonly(node, None)
    return schema


ConfigStore.instance().store(name="moe_layer_schema", node=_schema())


def parse(arguments: Sequence[str]) -> Command | None:
    """None if the arguments only ask for something to be printed, as `--cfg job` does."""
    options, words = _own_flags(arguments)
    # Hydra's parser does not take overrides and flags mixed. Of a key that is typed twice, the last value holds.
    flags = [word for word in words if not is_override(word)]
    overrides = [word.partition("=")[::2] for word in words if is_override(word)]
    overrides = [(key, value) for at, (key, value) in enumerate(overrides) if key not in dict(overrides[at + 1 :])]
    composed: list[tuple[DictConfig, list[ConfigFile]]] = []

    @hydra.main(config_path=str(CONF), config_name="config", version_base="1.3")
    def collect(tree: DictConfig) -> None:
        composed.append((tree, files_in_use()))

    with UserFolders(options.config_path, options.config_dir, options.config_name) as folders:
        try:
            translated = [each for key, value in overrides for each in _translated(key, value, folders)]
            with _command_line([*_NO_OUTPUT, *translated, *folders.flags, *flags]):
                collect()
            if not composed:
                return None
            tree, files = composed[0]
            # Checked against the schema again, because `+typo=1` gets past Hydra.
            plain = cast(dict, OmegaConf.to_container(tree, throw_on_missing=True))
            merged = OmegaConf.to_container(OmegaConf.merge(_schema(), plain), resolve=True)
        except (HydraException, OmegaConfBaseException, MissingConfigException, YAMLError, ValueError) as error:
            raise JobError(folders.as_named(_explain(error))) from error
    keys = [each.partition("=")[0].lstrip("+~") for each in translated]
    return _command(config_from(cast(dict, merged)), keys, files)


def is_override(word: str) -> bool:
    return "=" in word and not word.startswith("-")


def _own_flags(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser("train.py", add_help=False, allow_abbrev=False)
    parser.add_argument("--local_rank", "--local-rank")  # from DeepSpeed's launcher, which sets LOCAL_RANK too
    for name in ("path", "dir", "name"):
        parser.add_argument(f"--config-{name}")
    # These are spelt out here, because argparse would take Hydra's -c for an abbreviation of them.
    short = {"-cp": "--config-path", "-cd": "--config-dir", "-cn": "--config-name"}
    split = [word.partition("=") for word in arguments]
    return parser.parse_known_args([short.get(flag, flag) + equals + value for flag, equals, value in split])


def _translated(key: str, value: str, folders: UserFolders) -> list[str]:
    if key == "model" and value not in presets() and not folders.has_preset("model", value):
        if "/" not in value and not os.path.isdir(value):  # A hub name has a slash.
            raise JobError(f"model must be a hub name, a folder or one of {', '.join(presets())}, got {value!r}")
        return ["model=pretrained", f"model.name={literal(value)}"]
    name = key.lstrip("+")
    return [f"{'++' + name if is_in_a_dict(name) else key}={for_hydra(name, value)}"]


def _command(config: Config, keys: list[str], files: list[ConfigFile]) -> Command:
    typed = [key for file in files if file.is_users for key in file.keys]
    typed += [key for key in keys if "." in key and not key.startswith("hydra.")]
    chosen = {}
    for group, name in (file.name.split("/") for file in files if file.is_choice and not file.is_users):
        if group in keys or any(file.is_users for file in files if file.is_primary):
            own = (key for file in files if file.name.startswith(f"{group}/") for key in file.keys)
            chosen[group] = Preset(name, tuple(key for key in own if key.startswith(f"{group}.")))
    if "train.steps" in keys and "train.epochs" in typed and config.train.steps and config.train.epochs is not None:
        raise JobError("train.steps and train.epochs both say how long to train: remove one, or add train.epochs=null")
    return Command(config, tuple(dict.fromkeys(typed)), chosen)


@contextmanager
def _command_line(arguments: list[str]) -> Iterator[None]:
    """Hydra reads sys.argv, and prints errors itself unless it is asked for tracebacks."""
    argv, full_error = sys.argv, os.environ.get("HYDRA_FULL_ERROR")
    sys.argv, os.environ["HYDRA_FULL_ERROR"] = ["train.py", *arguments], "1"
    try:
        yield
    finally:
        sys.argv = argv
        os.environ["HYDRA_FULL_ERROR"] = full_error or "0"


def _explain(error: Exception) -> str:
    if isinstance(error, OverrideParseException):
        return (
            f"cannot read {error.override!r}: write KEY=VALUE, and quote a value with odd characters, as KEY=\"'a,b'\""
        )
    cause: BaseException = error
    while cause.__cause__ is not None and not isinstance(cause, OmegaConfBaseException):
        cause = cause.__cause__
    if not isinstance(cause, OmegaConfBaseException) or not cause.full_key:
        return str(error).split("Config search path")[0]
    key = str(cause.full_key)
    if isinstance(cause, KeyError | AttributeError) and key not in DEFAULTS:
        return no_such_setting(key)
    return f"{key}: {str(cause).splitlines()[0]}"
