"""What a setting may be, stated beside its field: `steps: Annotated[int, at_least(0)]`."""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from moe_layer.core.checks import require, require_int, require_one_of

Rule = Callable[[str, Any], None]  # raises a ValueError that names the key


def rule(expected: str, holds: Callable[[Any], bool]) -> Rule:
    return lambda key, value: require(holds(value), key, expected, value)


def at_least(minimum: int) -> Rule:
    return lambda key, value: require_int(key, value, minimum)


def one_of(*options: str) -> Rule:
    return lambda key, value: require_one_of(key, value, options)


POSITIVE = rule("positive", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = rule("finite, not negative", lambda value: 0 <= value < math.inf)
FRACTION = rule("between 0 and 1", lambda value: 0 <= value <= 1)
NOT_EMPTY = rule("a path or null", bool)


def check_fields(section: Any, prefix: str) -> None:
    """Applies the rules of a dataclass's fields. None passes them all."""
    for field in fields(section):
        if (value := getattr(section, field.name)) is not None:
            for check in getattr(field.type, "__metadata__", ()):
                check(prefix + field.name, value)
