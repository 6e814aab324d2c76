"""A model of `moe_layer.kernels.gemm.hopper.gluon` on Triton's interpreter, so that the Hopper kernels run with no GPU.

Each group of warps is a thread, and one runs at a time, in random order. Everything asynchronous happens late: a load
first fills its block with NaN, and multiplications and stores read theirs only when waited for. So a stage that is
released or reused too early gives wrong numbers, and a wrong phase is a deadlock. Register layouts, swizzling and
fences are not modelled.
"""

import random
import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import TensorHandle
from triton.tools import tensor_descriptor

_DTYPES = {np.float16: tl.float16, np.float32: tl.float32, np.int32: tl.int32}
_random = random.Random(0)
_in_flight = []  # loads, which finish in any order
slow_loads = False  # if set, one finishes only when every group of warps waits, and the newest first
live_barriers = set()
_mine = threading.local()
_scheduler = threading.Semaphore(0)


def _int(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else value)


def _tensor(array, dtype):
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)))


class _Shared:
    def __init__(self, array):
        self.array, self.shape, self.dtype = array, array.shape, _DTYPES.get(array.dtype.type)

    def index(self, i):
        assert 0 <= _int(i) < len(self.array)
        item = self.array[_int(i)]
        return item[0] if item.dtype == object else _Shared(item)

    def reshape(self, shape):
        return _Shared(self.array.reshape([_int(size) for size in shape]))

    def permute(self, order):
        return _Shared(self.array.transpose(order))

    def store(self, value):
        self.array[...] = value.handle.data

    def load(self, layout):
        return _tensor(self.array.copy(), self.dtype)

    def slice(self, start, length):
        return _Shared(self.array[_int(start) : _int(start) + _int(length)])

    def widened(self):
        if self.array.dtype == np.uint8:
            return torch.tensor(self.array).view(torch.float8_e4m3fn).float().numpy()
        return self.array.astype(np.float32)


class _SideBySide(_Shared):
    """Blocks that are written as one wide matrix."""

    def index(self, i):
        return _SideBySide(self.array[_int(i)])

    def store(self, value):
        self.array[...] = np.split(value.handle.data, len(self.array), 1)


class _Barrier:
    def init(self, count):
        self.count = self.pending = _int(count)
        self.bytes = self.phase = 0
        live_barriers.add(self)

    def update(self, arrivals, nbytes=0):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + nbytes
        assert self.pending >= 0, "more arrivals than the barrier expects"
        if self.pending == self.bytes == 0:
            self.pending, self.phase = self.count, self.phase ^ 1


def _allocate(dtype, shape, layout):
    shape = [_int(size) for size in shape]
    if dtype == tl.int64:
        return _Shared(np.array([[_Barrier()] for _ in range(shape[0])]))
    if dtype == tl.int32:
        return _Shared(np.full(shape, 2**30, np.int32))
    return _Shared(np.full(shape, np.nan, np.float32 if dtype == tl.float32 else np.float16))


def _wait_until(condition):
    _mine.state.ready = condition
    _scheduler.release()
    _mine.state.turn.acquire()


def _warp_specialize(partitions, warps, registers):
    def body(state, function, arguments):
        _mine.state, _mine.products, _mine.stores, _mine.copies = state, [], [], []
        state.turn.acquire()
        try:
            function(*arguments)
            assert not _mine.stores, "the program ends with stores in flight"
        except Exception as error:
            errors.append(error)
        running.remove(state)
        _scheduler.release()

    errors = []
    running = [SimpleNamespace(turn=threading.Semaphore(0), ready=lambda: True, warps=_int(n)) for n in (4, *warps)]
    _in_flight.clear()
    for state, partition in zip(running, partitions, strict=True):
        threading.Thread(target=body, args=(state, *partition), daemon=True).start()
    while running and not errors:
        ready = [state for state in running if state.ready()]
        assert ready or _in_flight, "deadlock"
        if ready and (not _in_flight or slow_loads or _random.random() < 0.5):
            _random.choice(ready).turn.release()
            _scheduler.acquire()
        else:
            _in_flight.pop(-1 if slow_loads else _random.randrange(len(_in_flight)))()
    if errors:
        raise errors[0]
    assert not _in_flight, "the program ends with loads in flight"


def tma_load(descriptor, coordinates, barrier, block):
    def finish():
        block.array[...] = values
        barrier.update(0, -values.nbytes)

    values = descriptor.load(coordinates).handle.data
    assert values.shape == block.shape
    block.array[...] = np.nan
    _in_flight.append(finish)


def copy_async(block, pointers, mask, cache_modifier):
    _mine.copies.append((block, tl.load(pointers, mask, 0.0)))
    block.array[...] = np.nan


def arrive_after_copies(barrier, increment_count):
    def finish():
        for block, values in copies:
            block.store(values)
        barrier.update(threads)

    threads, copies, _mine.copies = 32 * _mine.state.warps, _mine.copies, []
    _in_flight.append(finish)


def tma_store(descriptor, coordinates, block):
    _mine.stores.append(lambda: descriptor.store(coordinates, _tensor(block.array.copy(), tl.float16)))


def tma_store_wait(pending):
    while len(_mine.stores) > _int(pending):
        _mine.stores.pop(0)()


def warpgroup_mma_init(value):
    return value if isinstance(value, SimpleNamespace) else SimpleNamespace(sum=value.handle.data.copy())


def warpgroup_mma(a, b, accumulator, is_async=False, use_acc=True):
    accumulator = warpgroup_mma_init(accumulator)
    if not use_acc:
        accumulator = SimpleNamespace(sum=np.zeros_like(accumulator.sum))
    _mine.products.append((_Shared(a.handle.data) if isinstance(a, tl.tensor) else a, b, accumulator))
    return accumulator if is_async else warpgroup_mma_wait(0, (accumulator,))


def warpgroup_mma_wait(pending, deps):
    while len(_mine.products) > pending:
        a, b, accumulator = _mine.products.pop(0)
        accumulator.sum += a.widened() @ b.widened()
    results = tuple(map(_finished, deps))
    return results if len(results) > 1 else results[0]


def _finished(value):
    """A sum that still has products to come is no tensor, so nothing can compute with it."""
    if isinstance(value, tl.tensor) or any(value is product[2] for product in _mine.products):
        return value
    return _tensor(value.sum, tl.float32)


def _arrive(barrier, pred=True):
    if _int(pred):
        barrier.update(1)
    _wait_until(lambda: True)


def reinterpret(buffer, dtype, shape, layout):
    """A swizzled block keeps its columns in runs of 64, so its column halves lie one after the other."""
    if dtype == tl.float8e4nv:
        return _Shared(buffer.array.view(np.uint8)).reshape(shape)
    if len(shape) == 3 and _int(shape[2]) > buffer.shape[-1]:
        return _SideBySide(buffer.array.reshape(_int(shape[0]), -1, *buffer.shape[1:]))
    if len(shape) == 3:
        return buffer.reshape(shape)
    halves, one, rows, columns = map(_int, shape)
    return _Shared(buffer.array.reshape(one, rows, halves, columns).transpose(2, 0, 1, 3))


def pinned(values):
    return values


def Descriptor(tensor, shape, strides, box, layout):
    return tensor_descriptor.TensorDescriptor(tensor, shape, strides, box)


def _nothing(*arguments, **options):
    return None


class _Language:
    class constexpr:
        def __new__(cls, value):
            return value

    allocate_shared_memory, warp_specialize = staticmethod(_allocate), staticmethod(_warp_specialize)
    arange = staticmethod(lambda start, end, layout: tl.arange(start, end))
    zeros = staticmethod(lambda shape, dtype, layout: tl.full(shape, 0, dtype))
    to_tensor = staticmethod(lambda value: tl.full((), value, tl.int32))
    num_warps = staticmethod(lambda: _mine.state.warps)
    convert_layout = staticmethod(lambda value, layout, assert_trivial=False: value)
    full_like = staticmethod(lambda like, value, dtype=None: tl.full(like.shape, value, dtype or like.dtype))

    def __getattr__(self, name):
        return _nothing if name.endswith("Layout") else getattr(tl, name)


def jit(function=None, **options):
    if function is None:
        return jit
    function.__globals__["tl"] = tl  # the interpreter looks for it
    return triton.jit(function)


gl = _Language()
barrier = fence_async_shared = prefetch_line = _nothing
mbarrier = SimpleNamespace(
    MBarrierLayout=_nothing,
    init=_Barrier.init,
    invalidate=live_barriers.remove,
    arrive=_arrive,
    expect=lambda barrier, nbytes: barrier.update(1, _int(nbytes)),
    wait=lambda barrier, parity: _wait_until(lambda: barrier.phase != _int(parity)),
)
