"""Calling a kernel that has run before. The only file that knows how Triton specialises and launches one.

At every launch Triton describes each argument in a string and compares each global that the kernel uses, which takes
longer than a small batch's kernels run. Here a cheaper key leads straight to the compiled kernel.
"""

import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from moe_layer.core.backends import KNOWN_TRITONS, triton_release

# On AMD, Triton specialises on storage sizes too.
_POSSIBLE = triton_release() in KNOWN_TRITONS and not torch.version.hip
_compiled: dict[tuple[Any, ...], Any] = {}
_free_positions: dict[Any, list[int]] = {}  # of each kernel's integers that are not specialised on
_caught = threading.local()


def is_direct() -> bool:
    """Whether launches take the short way. It would bypass a profiler that listens to Triton's launches."""
    hook = triton.knobs.runtime.launch_enter_hook
    return _POSSIBLE and not getattr(hook, "calls", hook)


def current_stream(gpu: int) -> int:
    return triton.runtime.driver.active.get_current_stream(gpu)


def call(kernel: Any, grid: tuple[int, ...], gpu: int, arguments: tuple[Any, ...], options: dict) -> Any:
    """Returns the compiled kernel, or None from the interpreter."""
    if not is_direct():
        return kernel[grid](*arguments, **options)
    if (free := _free_positions.get(kernel.fn)) is None:
        parameters = getattr(kernel, "params", ())  # an interpreted kernel has none
        free = _free_positions[kernel.fn] = [each.num for each in parameters if each.do_not_specialize]
    traits = _traits(arguments)
    for position in free:
        traits[position] = -(2**31) <= arguments[position] < 2**31
    key = (kernel.fn, gpu, *options.items(), *traits)
    if (compiled := _compiled.get(key)) is not None:
        _start(compiled.run, compiled, grid, current_stream(gpu), arguments)
    elif (compiled := kernel[grid](*arguments, **options)) is not None:
        _compiled[key] = compiled
    return compiled


def bind(compiled: Any, grid: tuple[int, ...], stream: int, arguments: tuple[Any, ...]) -> Callable[[], None]:
    """A launch as one call into C, with its descriptors encoded already. An address will do for a tensor."""
    python_half, c_half = _split_launcher(compiled)
    _start(python_half, compiled, grid, stream, arguments)
    return functools.partial(c_half, *_caught.arguments)


@functools.cache
def _split_launcher(compiled: Any) -> tuple[Any, Any]:
    from triton.backends.nvidia.driver import wrap_handle_tensordesc

    python_half, c_half = copy.copy(compiled.run), compiled.run.launch
    if inspect.isfunction(c_half):  # wrapped, to encode descriptors
        c_half = inspect.getclosurevars(c_half).nonlocals["launcher"]
    described = getattr(compiled.metadata, "tensordesc_meta", None)
    python_half.launch = wrap_handle_tensordesc(_catch, compiled.src.signature, described)
    return python_half, c_half


def _catch(*arguments: Any) -> None:
    _caught.arguments = arguments


def _start(launcher: Any, compiled: Any, grid: tuple[int, ...], stream: int, arguments: tuple[Any, ...]) -> None:
    launcher(*(*grid, 1, 1)[:3], stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments)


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
