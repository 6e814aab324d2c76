"""Attributes that hold for the length of a block."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Assignment = tuple[Any, str, Any]  # an object, the name of its attribute, and a value

_ABSENT = object()


@contextmanager
def assigned(assignments: Iterable[Assignment]) -> Iterator[None]:
    """Writes to each object's `__dict__`, past `nn.Module.__setattr__`, which is too slow for every training step."""
    earlier: list[tuple[Any, str, Any]] = []
    try:
        for owner, name, value in assignments:
            attributes = owner.__dict__
            earlier.append((attributes, name, attributes.get(name, _ABSENT)))
            attributes[name] = value
        yield
    finally:
        for attributes, name, value in reversed(earlier):
            if value is _ABSENT:
                del attributes[name]
            else:
                attributes[name] = value
