"""Argument checks whose messages name the argument, what came and what was expected."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def require(holds: bool, name: str, expected: str, got: object) -> None:
    if not holds:
        raise ValueError(f"{name} must be {expected}, got {got!r}")


def require_one_of(name: str, value: object, options: Collection[object]) -> None:
    if value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, got {value!r}")


def require_int(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")


def require_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """A letter in `shape` stands for any size."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if not _fits(tensor.shape, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    if tensor.dtype not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, like the input, got {tensor.device}")


def _fits(shape: Sequence[int], pattern: Sequence[int | str]) -> bool:
    return len(shape) == len(pattern) and all(
        isinstance(wanted, str) or size == wanted for size, wanted in zip(shape, pattern, strict=True)
    )
