"""Calling a kernel that has run before. The only file that knows what Triton specialises a kernel on.

At every launch Triton describes each argument in a string and compares each global that the kernel uses, which takes
longer than a small batch's kernels run. Here a cheaper key leads straight to the compiled kernel.
"""

from typing import Any

import torch
from torch import Tensor

_compiled: dict[tuple[Any, ...], Any] = {}
_free_positions: dict[Any, list[int]] = {}  # of each kernel's integers that are not specialised on


def call(kernel: Any, grid: tuple[int, ...], card: int | None, arguments: tuple[Any, ...], options: dict) -> None:
    if torch.version.hip:  # there Triton also specialises on the size of a tensor's storage
        kernel[grid](*arguments, **options)
        return
    if (free := _free_positions.get(kernel.fn)) is None:
        parameters = getattr(kernel, "params", ())  # an interpreted kernel has none
        free = _free_positions[kernel.fn] = [each.num for each in parameters if each.do_not_specialize]
    traits = _traits(arguments)
    for position in free:
        traits[position] = -(2**31) <= arguments[position] < 2**31
    key = (kernel.fn, card, *options.items(), *traits)
    if (compiled := _compiled.get(key)) is not None:
        compiled[(*grid, 1, 1)](*arguments)
    elif (compiled := kernel[grid](*arguments, **options)) is not None:  # the interpreter compiles nothing
        _compiled[key] = compiled


def _traits(arguments: tuple[Any, ...]) -> list[Any]:
    """Equal for two calls only if Triton would give them the same kernel."""
    traits: list[Any] = []
    for value in arguments:
        if value is None or type(value) is int:
            traits.append(value)
        elif isinstance(value, Tensor):
            traits.append((value.dtype, value.data_ptr() % 16 == 0))
        elif isinstance(value, tuple):
            traits.append(tuple(_traits(value)))
        elif hasattr(value, "block_shape"):  # a descriptor; ours take their layout from their rank
            traits.append((value.base.dtype, tuple(value.block_shape)))
        else:
            traits.append(value)
    return traits
