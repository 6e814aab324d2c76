"""A recording of one call's allocations, launches and torch ops, to be played on other tensors of the same layout.

Each input and each new tensor has a slot, and a launch's pointers are kept as offsets into slots. The only file that
uses torch's dispatch modes.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from moe_layer.kernels.runtime import relaunch
from moe_layer.kernels.runtime.launch import listening

_aten = torch.ops.aten
_ALLOCATIONS = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}
_recording = threading.Lock()  # a dispatch mode saves and restores flags that all threads share

Template = Callable[[Any], Any]  # from the slots' tensors, or from their addresses, to an argument


@dataclass(frozen=True, eq=False)
class _Launch:
    compiled: Any
    grid: tuple[int, ...]
    slots: list[int]
    arguments: Template


@functools.lru_cache(maxsize=4096)
def _bound(launch: _Launch, stream: int, *addresses: int) -> Callable[[], None]:
    """Worth keeping, because the allocator hands out the same addresses step after step."""
    arguments = launch.arguments(dict(zip(launch.slots, addresses, strict=True)))
    return relaunch.bind(launch.compiled, launch.grid, stream, arguments)


class Tape(NamedTuple):
    steps: list[tuple[_Launch | Template, list[int]]]  # a launch or a new tensor, and the slots that it is last to use
    results: list[int]

    def play(self, inputs: list[Tensor]) -> list[Tensor]:
        tensors: list[Any] = list(inputs)
        addresses = [tensor.data_ptr() for tensor in inputs]
        stream = relaunch.current_stream(inputs[0].get_device())
        for step, finished in self.steps:
            if isinstance(step, _Launch):
                _bound(step, stream, *map(addresses.__getitem__, step.slots))()
            else:
                tensors.append(step(tensors))
                addresses.append(tensors[-1].data_ptr())
            for slot in finished:
                tensors[slot] = None
        return [tensors[slot] for slot in self.results]


def ops_are_watched() -> bool:
    """Whether a dispatch mode, such as selective checkpointing's, expects the same ops from every call."""
    return _get_current_dispatch_mode() is not None


def record(function: Callable[[], Sequence[Tensor]], inputs: list[Tensor]) -> tuple[Sequence[Tensor], Tape | None]:
    """The function's results, and its tape unless it did something that a tape cannot hold."""
    recorder = _Recorder(inputs)
    with _recording, recorder, listening(recorder.note_launch):
        results = function()
    return results, recorder.finish(results)


class _Unrecordable(Exception):
    pass


class _Address(int):
    data_ptr = int.__int__  # all that a launch asks of a descriptor's tensor


class _Slot(NamedTuple):
    start: int
    end: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "_Slot":
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        length = (last + 1) * tensor.itemsize if tensor.numel() else 0
        return cls(tensor.data_ptr(), tensor.data_ptr() + length, tensor.shape, tensor.stride(), tensor.dtype)


class _Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self._slots = [_Slot.of(tensor) for tensor in inputs]
        self._steps: list[_Launch | Template] = []
        self._last_step: dict[int, int] = {}  # of each slot
        ordered = sorted(self._slots, key=lambda slot: slot.start)
        # A pointer into inputs that overlap could be meant for either.
        self._failed = any(first.end > second.start for first, second in pairwise(ordered))

    def __torch_dispatch__(self, op: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        result = op(*arguments, **options)
        with self._noting():
            if op.overloadpacket in _ALLOCATIONS:
                shape, strides, dtype, device = tuple(result.shape), result.stride(), result.dtype, result.device
                self._fill_slot(result, lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=device))
            elif not (op.is_view and _shares_storage(result, arguments[0])):
                if not isinstance(result, Tensor) or any(isinstance(value, Tensor) for value in options.values()):
                    raise _Unrecordable
                fill = self._template(arguments, self._tensor) or (lambda _: arguments)
                self._fill_slot(result, lambda tensors: op(*fill(tensors), **options))
        return result

    def note_launch(self, compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> None:
        with self._noting():
            if compiled is None or (fill := self._template(arguments, self._pointer)) is None:
                raise _Unrecordable
            slots = [slot for slot, step in self._last_step.items() if step == len(self._steps)]
            self._steps.append(_Launch(compiled, grid, slots, fill))

    def finish(self, results: Sequence[Tensor]) -> Tape | None:
        with self._noting():
            kept = [self._slot_of(result) for result in results]
            if [self._slots[slot] for slot in kept] != list(map(_Slot.of, results)):  # a view
                raise _Unrecordable
        if self._failed:
            return None
        finished: list[list[int]] = [[] for _ in self._steps]
        for slot, step in self._last_step.items():
            if slot not in kept:
                finished[step].append(slot)
        return Tape(list(zip(self._steps, finished, strict=True)), kept)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except _Unrecordable:
            self._failed = True

    def _fill_slot(self, tensor: Tensor, run: Template) -> None:
        self._last_step[len(self._slots)] = len(self._steps)
        self._slots.append(_Slot.of(tensor))
        self._steps.append(run)

    def _template(self, value: Any, of_tensor: Callable[[Tensor], Template]) -> Template | None:
        """None for a value that holds no tensor."""
        if isinstance(value, Tensor):
            return of_tensor(value)
        if hasattr(value, "block_shape"):
            fields = {name: field for name, field in vars(value).items() if name != "base"}
            describe, address = functools.partial(value.__class__, **fields), of_tensor(value.base)
            return lambda addresses: describe(_Address(address(addresses)))
        if not isinstance(value, tuple | list):
            return None
        templates = [self._template(item, of_tensor) for item in value]
        fixed = [None if template else item for item, template in zip(value, templates, strict=True)]
        if not any(templates):
            return None
        return lambda slots: tuple([each(slots) if each else item for each, item in zip(templates, fixed, strict=True)])

    def _tensor(self, tensor: Tensor) -> Template:
        slot, shape, strides = self._use(self._slot_of(tensor)), tensor.shape, tensor.stride()
        if self._slots[slot] == _Slot.of(tensor):
            return lambda tensors: tensors[slot]
        if self._slots[slot].dtype != tensor.dtype:
            raise _Unrecordable
        offset = (tensor.data_ptr() - self._slots[slot].start) // tensor.itemsize
        return lambda tensors: tensors[slot].as_strided(shape, strides, tensors[slot].storage_offset() + offset)

    def _pointer(self, tensor: Tensor) -> Template:
        slot = self._use(self._slot_of(tensor))
        offset = tensor.data_ptr() - self._slots[slot].start
        return lambda addresses: addresses[slot] + offset

    def _slot_of(self, tensor: Tensor) -> int:
        """The newest that holds it, because the allocator hands a freed tensor's memory out again."""
        wanted = _Slot.of(tensor)
        for number, slot in reversed(list(enumerate(self._slots))):
            if slot == wanted or slot.start <= wanted.start < slot.end:
                return number
        raise _Unrecordable

    def _use(self, slot: int) -> int:
        self._last_step[slot] = len(self._steps)
        return slot


def _shares_storage(result: Tensor | Sequence[Tensor], source: Tensor) -> bool:
    first = result if isinstance(result, Tensor) else result[0]
    return first.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
