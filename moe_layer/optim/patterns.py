"""Chooses parameters by patterns of their names."""

import difflib
from collections.abc import Sequence
from fnmatch import fnmatchcase

from torch import Tensor, nn

from moe_layer.core.checks import require
from moe_layer.optim.roles import ROLES, roles_of


def matching(model: nn.Module, patterns: str | Sequence[str], setting: str) -> set[Tensor]:
    """The trainable parameters that any pattern matches. A pattern that matches none is an error in `setting`.

    A pattern is one of ROLES, or whole neighbouring parts of a dotted name, with the wildcards of file names.
    """
    patterns = [patterns] if isinstance(patterns, str) else patterns
    are_texts = isinstance(patterns, Sequence) and all(isinstance(each, str) and each for each in patterns)
    require(are_texts and len(patterns) > 0, setting, "a pattern or a list of patterns", patterns)
    roles = roles_of(model)
    named = {name: each for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    found: set[Tensor] = set()
    for pattern in patterns:
        matches = {
            parameter
            for name, parameter in named.items()
            if roles[parameter].name == pattern or fnmatchcase(f".{name}.", f"*.{pattern}.*")
        }
        if not matches:
            known = {part for name in named for part in name.split(".")} | {roles[each].name for each in named.values()}
            close = difflib.get_close_matches(pattern, sorted(known), n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Name a part of a name, or one of {', '.join(ROLES)}"
            raise ValueError(f"{setting}: {pattern!r} matches no parameter that trains. {hint}")
        found |= matches
    return found


def freeze(model: nn.Module, patterns: str | Sequence[str], *, setting: str = "patterns") -> None:
    """Stops the matching parameters from training. Call it before the first forward and the optimizer."""
    frozen = matching(model, patterns, setting)
    if all(parameter in frozen or not parameter.requires_grad for parameter in model.parameters()):
        raise ValueError(f"{setting} would freeze every parameter, and leave nothing to train")
    for parameter in frozen:
        parameter.requires_grad_(False)
