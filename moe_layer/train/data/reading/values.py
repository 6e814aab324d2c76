"""Names, text and JSON as rows hold them."""

import json
from collections.abc import Mapping
from typing import Any

from moe_layer.train.data.config import DataError

DEEPEST = 64  # lists and objects inside one another


class RepeatedNameError(Exception):
    """Its argument is the name."""

    def at(self, where: str) -> DataError:
        return DataError(f"{where}: {self.args[0]!r} stands twice, with different values; keep one")


def fields_of(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """`dict` alone would keep the last of a name's values, and lose the others in silence."""
    fields = dict(pairs)
    for name, value in pairs if len(fields) < len(pairs) else ():
        if name.strip() and fields[name] is not value and fields[name] != value:
            raise RepeatedNameError(name)
    return fields


def plain_name(name: object) -> str:
    return str(name).strip(" \t\xa0\ufeff").casefold()


def filled_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the filled values by plain name. A table gives each row every column, also those that it lacks."""
    return {plain_name(name): value for name, value in row.items() if value is not None and value != ""}


def parsed(value: Any, where: str, name: str) -> Any:
    """Where a list or an object is due, JSON text may stand for it, as in a CSV cell."""
    try:
        return shallow(json.loads(value, object_pairs_hook=fields_of) if isinstance(value, str) else value, where)
    except json.JSONDecodeError as error:
        raise DataError(f"{where}: {name} must hold JSON ({error.msg}), got {value!r:.60}") from None
    except RepeatedNameError as error:
        raise error.at(where) from None
    except RecursionError:
        raise _too_deep(where) from None


def shallow(value: Any, where: str) -> Any:
    level = [value]
    for _ in range(DEEPEST):
        containers = (each for each in level if isinstance(each, list | dict))
        if not (
            level := [inner for each in containers for inner in (each.values() if isinstance(each, dict) else each)]
        ):
            return value
    raise _too_deep(where)


def without_null_keys(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every object in a column every key that any of them has."""
    return {column: _without_nulls(value) for column, value in row.items()}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(inner) for inner in value]
    return value


def clean(text: str, where: str) -> str:
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise DataError(f"{where}: the text holds half of a surrogate pair, {text[error.start]!a}") from None
    return text.replace("\r\n", "\n")


def _too_deep(where: str) -> DataError:
    return DataError(f"{where}: the row nests lists and objects more than {DEEPEST} deep")
