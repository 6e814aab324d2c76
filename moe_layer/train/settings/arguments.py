"""From the command line to a `Config`, through Hydra."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast, get_type_hints

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from moe_layer.train.errors import JobError
from moe_layer.train.settings.config import DEFAULTS, Config, no_such_setting

_PACKAGE = Path(__file__).resolve().parents[2]
_CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"  # installed, or a checkout
_TYPES = {
    f"{section}.{name}": kind
    for section, schema in get_type_hints(Config).items()
    for name, kind in get_type_hints(schema).items()
}
_PATH_OR_PATHS = ("data.path", "data.eval_path")
# Hydra would give each rank a folder and a log under outputs/. The job has one folder, run.dir. These are not in
# conf/config.yaml because --config-path replaces that file.
_NO_OUTPUT = ("hydra.run.dir=.", "hydra.output_subdir=null", "hydra/job_logging=none", "hydra/hydra_logging=none")

ConfigStore.instance().store(name="moe_layer_schema", node=Config)


def parse(arguments: Sequence[str]) -> Config | None:
    """None if the arguments only ask for something to be printed, as `--cfg job` does."""
    trees: list[DictConfig] = []

    @hydra.main(config_path=str(_CONF), config_name="config", version_base="1.3")
    def collect(tree: DictConfig) -> None:
        trees.append(tree)

    try:
        with _command_line([*_NO_OUTPUT, *_for_hydra(arguments)]):
            collect()
        if not trees:
            return None
        # Checked against the schema again, because `+typo=1` gets past Hydra.
        plain = cast(dict, OmegaConf.to_container(trees[0], throw_on_missing=True))
        config = cast(Config, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), plain)))
    except (HydraException, OmegaConfBaseException, MissingConfigException, YAMLError, ValueError) as error:
        raise JobError(_explain(error)) from error
    # Only here can the user's train.steps be told from a preset's, which train.epochs replaces.
    if config.train.epochs is not None and config.train.steps and any(w.startswith("train.steps=") for w in arguments):
        raise JobError("train.steps and train.epochs both say how long to train: set one, or train.epochs=null")
    return config


def presets() -> list[str]:
    return sorted(file.stem for file in (_CONF / "model").glob("*.yaml"))


def _for_hydra(arguments: Sequence[str]) -> Iterator[str]:
    """Overrides first and then flags, since Hydra's parser does not take them mixed."""
    flags: list[str] = []
    overrides: list[str] = []
    words = iter(arguments)
    for word in words:
        if re.match(r"--local[-_]rank(=|$)", word):  # from DeepSpeed's launcher, which sets LOCAL_RANK too
            if "=" not in word:
                next(words, None)
        elif word in ("-m", "--multirun"):
            raise JobError("--multirun is not supported: start one job for each setting")
        else:
            (overrides if "=" in word and not word.startswith("-") else flags).append(word)

    for override in overrides:
        key, _, value = override.partition("=")
        if key == "model" and not _is_preset(value, flags):
            yield from ("model=pretrained", f"model.name={_literal(value)}")
        elif key.startswith(("model.config.", "engine.config.")):
            yield f"++{override}"
        else:
            yield f"{key}={_as_typed(key.lstrip('+'), value)}"
    yield from flags


def _is_preset(value: str, flags: list[str]) -> bool:
    """Anything else is a hub name, which has a slash, or a folder."""
    folders = [Path(flag.rpartition("=")[2]) for flag in flags]  # --config-dir is among them
    if value in presets() or any((folder / "model" / f"{value}.yaml").is_file() for folder in folders):
        return True
    if "/" not in value and not os.path.isdir(value):
        raise JobError(f"model must be a hub name, a folder or one of {', '.join(presets())}, got {value!r}")
    return False


def _as_typed(key: str, value: str) -> str:
    """Hydra's grammar would make numbers of 3.10 and 1e-4, and choke on the commas and accents of file names."""
    is_list = value.startswith("[") and value.endswith("]")
    if key in _PATH_OR_PATHS and (not is_list or os.path.exists(value)):
        return _literal(value)
    if is_list and (key in _PATH_OR_PATHS or _TYPES.get(key) == list[str]):
        items = re.findall(r"""\s*('[^']*'|"[^"]*"|[^,\s][^,]*)""", value[1:-1])
        return f"[{','.join(_literal(item.strip()) for item in items)}]"
    is_text = _TYPES.get(key) in (str, str | None) and key != "wandb.mode"  # which also takes false
    return _literal(value) if is_text else value


def _literal(value: str) -> str:
    if value == "null" or value.startswith(("'", '"')):
        return value
    return QuotedString(value, Quote.single).with_quotes()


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
