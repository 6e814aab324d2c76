"""An optimizer's state in host memory. It visits the GPU for its update, a few parameters at a time."""

import functools
import weakref
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from moe_layer.optim.members import Member, local
from moe_layer.optim.rules import Group, LocalState, Update

BATCH_BYTES = 256 * 2**20  # of state that travels together, unless one parameter has more
IN_FLIGHT = 2  # batches on the GPU: one arrives and is updated while the one before leaves

Batch = list[tuple[Member, LocalState]]


def host_zeros_like(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Sharded like `parameter`, and pinned if that is on a GPU."""
    zeros = torch.zeros_like(parameter, dtype=dtype, device="cpu", memory_format=torch.contiguous_format)
    with torch.no_grad():
        storage = local(zeros).untyped_storage()
    if parameter.is_cuda and storage.nbytes() > 0:
        # torch's own allocator of pinned memory rounds each size up to a power of two.
        runtime = torch.cuda.cudart()
        torch.cuda.check_error(int(runtime.cudaHostRegister(storage.data_ptr(), storage.nbytes(), 0)))
        weakref.finalize(storage, runtime.cudaHostUnregister, storage.data_ptr()).atexit = False
    return zeros


def update_from_host(update: Update, members: Batch, group: Group, grad_scale: Tensor) -> None:
    """Runs `update` on copies of the state on the device, and copies them back. The host does not wait."""
    device, streams = grad_scale.device, torch.get_device_module(grad_scale.device)
    main, outward = streams.current_stream(device), _outward_stream(device)
    leaving: deque[tuple[Any, Batch]] = deque()  # copies, whose memory must not be reused until their event
    for batch in _batches(members):
        if len(leaving) == IN_FLIGHT:
            main.wait_event(leaving.popleft()[0])
        copies = [(member, _copied_to(device, state)) for member, state in batch]
        update(copies, group, grad_scale)
        outward.wait_stream(main)
        with streams.stream(outward):
            for (_, state), (_, copy) in zip(batch, copies, strict=True):
                for key in state.keys() - {"step"}:
                    state[key].copy_(copy[key], non_blocking=True)
        leaving.append((outward.record_event(), copies))
    main.wait_stream(outward)


def _copied_to(device: torch.device, state: LocalState) -> LocalState:
    return {key: tensor.to(device, non_blocking=True, copy=key != "step") for key, tensor in state.items()}


def _batches(members: Batch) -> Iterator[Batch]:
    batch: Batch = []
    held = 0
    for member, state in members:
        size = sum(tensor.nbytes for tensor in state.values())
        if batch and held + size > BATCH_BYTES:
            yield batch
            batch, held = [], 0
        batch.append((member, state))
        held += size
    yield batch


@functools.cache
def _outward_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
