"""How the text after KEY= is read, and how a setting is written so that it can be pasted."""

import itertools
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any, get_type_hints

from hydra.core.override_parser.types import Quote, QuotedString

from moe_layer.train.settings.command import setting_of
from moe_layer.train.settings.config import Config

_TYPES = {
    f"{section}.{name}": kind
    for section, schema in get_type_hints(Config).items()
    for name, kind in get_type_hints(schema).items()
}
_PATH_OR_PATHS = ("data.path", "data.eval_path")
_ITEM = re.compile(r"""\s*('[^']*'|"[^"]*"|\[[^\]]*\]|\{[^}]*\}|[^,\s][^,]*)""")


def is_in_a_dict(key: str) -> bool:
    """Whether it lies below a setting that takes any keys, as `model.config.hidden_size` does."""
    return key.count(".") > 1 and _TYPES.get(setting_of(key)) == dict[str, Any]


def is_text(key: str) -> bool:
    key = _of_a_source(key)
    takes_false = key == "wandb.mode"
    return key in _PATH_OR_PATHS or (_TYPES.get(key) in (str, str | None) and not takes_false)


def for_hydra(key: str, value: str) -> str:
    """Hydra's grammar would make numbers of 3.10 and 1e-4, and choke on the commas and accents of file names."""
    key = _of_a_source(key)
    has_brackets = value.startswith("[") and value.endswith("]")
    if _TYPES.get(key) == list[str] and not has_brackets:  # zsh takes brackets for a glob, so they may be left out
        value, has_brackets = f"[{value}]", True
    if has_brackets and (_TYPES.get(key) == list[str] or (key in _PATH_OR_PATHS and not os.path.exists(value))):
        return f"[{','.join(map(literal, items(value[1:-1])))}]"
    return literal(value) if is_text(key) else value


def items(text: str) -> list[str]:
    """Splits at the commas that are not within quotes or brackets."""
    return [item.strip() for item in _ITEM.findall(text)]


def literal(value: str) -> str:
    if value == "null" or value.startswith(("'", '"')):
        return value
    return QuotedString(value, Quote.single).with_quotes()


def as_arguments(values: Mapping[str, Any]) -> str:
    """Each KEY=VALUE as a shell must get it for the setting to have that value."""
    return " ".join(itertools.starmap(_as_argument, values.items()))


def _as_argument(key: str, value: Any) -> str:
    if value is None or isinstance(value, bool):
        value = "null" if value is None else str(value).lower()
    elif isinstance(value, list):
        value = ",".join(value) if value and _TYPES.get(key) == list[str] else f"[{','.join(map(str, value))}]"
    return shlex.quote(f"{key}={value}".replace("${", r"\${"))


def _of_a_source(key: str) -> str:
    """A source of a mix has the keys of `data`."""
    return re.sub(r"^data\.mix\.[^.]+\.", "data.", key)
