"""A call that keeps coming back is recorded once, and played from its tape afterwards.

Choosing tiles and building arguments takes longer than a small batch's kernels run, and the same layouts always give
the same launches.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from torch import Tensor

from moe_layer.core.precision import allows_tf32
from moe_layer.kernels.runtime import relaunch
from moe_layer.kernels.runtime.launch import launches_plainly
from moe_layer.kernels.runtime.tape import Tape, ops_are_watched, record

RECORDED_CALL = 4  # late enough that token counts which differ at random are not recorded


@dataclass
class _History:
    calls: int = 0
    tape: Tape | None = None


@functools.lru_cache(maxsize=128)
def history_of(*signature: Hashable) -> _History:
    return _History()


def taped(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor | None], options: Sequence[Hashable]
) -> Sequence[Tensor]:
    """`function(*tensors, *options)`, whose results are new tensors and whose launches follow from layouts alone."""
    inputs = [tensor for tensor in tensors if tensor is not None]
    device = inputs[0].device
    if not launches_plainly(device) or not relaunch.is_direct() or ops_are_watched():
        return function(*tensors, *options)
    layouts = [None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % 16) for t in tensors]
    history = history_of(function, device, allows_tf32(inputs[0].dtype), *layouts, *options)
    if history.tape is not None:
        return history.tape.play(inputs)
    history.calls += 1
    if history.calls != RECORDED_CALL:
        return function(*tensors, *options)
    results, history.tape = record(lambda: function(*tensors, *options), inputs)
    return results
