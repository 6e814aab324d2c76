"""`--multirun`: one command line that stands for a run with each combination of its values."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from moe_layer.train.errors import JobError
from moe_layer.train.settings.arguments import is_override
from moe_layer.train.settings.values import is_text, items

_FLAGS = ("-m", "--multirun")


@dataclass(frozen=True)
class Sweep:
    shared: list[str]  # the arguments of every run
    runs: dict[str, list[str]]  # each run's own arguments, by the name of its folder


def sweep_in(arguments: Sequence[str]) -> Sweep | None:
    """None without --multirun."""
    if not any(word in _FLAGS for word in arguments):
        return None
    words = [word for word in arguments if word not in _FLAGS]
    swept = {word: values for word in words if is_override(word) and len(values := _alternatives(word)) > 1}
    if not swept:
        raise JobError("--multirun needs a setting with several values, such as optimizer.lr=1e-3,3e-3")
    combinations = itertools.product(*swept.values())
    runs = {quote(",".join(word.lstrip("+") for word in own), safe="=,+"): list(own) for own in combinations}
    return Sweep([word for word in words if word not in swept], runs)


def _alternatives(override: str) -> list[str]:
    """Hydra expands its functions, such as range(3). Plain values are split here, and so stay as they were typed."""
    key, _, text = override.partition("=")
    values = items(text)
    if re.fullmatch(r"[a-z]+\(.*\)", text) and (text.startswith("choice(") or not is_text(key.lstrip("+"))):
        try:
            parsed = OverridesParser.create().parse_override(override)
            values = list(parsed.sweep_string_iterator()) if parsed.is_sweep_override() else [text]
        except (HydraException, TypeError, ValueError) as error:
            raise JobError(f"cannot sweep over {override!r}: give a list of values, choice() or range()") from error
    return [f"{key}={value}" for value in values]
