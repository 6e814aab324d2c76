"""An optimizer's state in host memory. It visits the GPU for its update, a bounded amount at a time."""

import functools
import mmap
import weakref
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer.optim import members
from moe_layer.optim.members import Part, local
from moe_layer.optim.rules import Group, Rule
from moe_layer.parallel.clip import shard_count
from moe_layer.parallel.placement import repoint_

_IN_FLIGHT = 2  # batches on the GPU: one arrives and is updated while the one before leaves
STAGING_BYTES = (
    _IN_FLIGHT * members.PIECE_BYTES
)  # on the GPU, unless one expert or one of Muon's dense matrices is larger


@torch.no_grad()
def host_zeros_like(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    """Sharded like `parameter`, and pinned if that is on a GPU.

    It has pages of its own, because torch's allocator of pinned memory would round its size up to a power of two.
    """
    zeros = torch.empty_like(parameter, dtype=dtype, device="cpu", memory_format=torch.contiguous_format)
    part = local(zeros)
    if part.numel() > 0:
        pages = mmap.mmap(-1, part.nbytes, access=mmap.ACCESS_COPY)
        repoint_(zeros, part := torch.frombuffer(pages, dtype=dtype).view(part.shape))
        if parameter.is_cuda:
            runtime = torch.cuda.cudart()
            with torch.cuda.device(parameter.device):
                if int(status := runtime.cudaHostRegister(part.data_ptr(), part.nbytes, 0)) != 0:
                    raise MemoryError(f"cannot pin host memory for the optimizer's state ({status})")
            weakref.finalize(pages, runtime.cudaHostUnregister, part.data_ptr()).atexit = False
    return zeros


def update_from_host(rule: Rule, parts: Sequence[Part], group: Group, grad_scale: Tensor) -> None:
    """Applies `rule` to copies of the state on the device, and copies them back. The host does not wait."""
    device, streams = grad_scale.device, torch.get_device_module(grad_scale.device)
    main, outward = streams.current_stream(device), _outward_stream(device)
    leaving: deque[tuple[Any, list[Part]]] = deque()  # copies, whose memory must not be reused until their event
    for batch in _batches(rule, parts):
        if len(leaving) == _IN_FLIGHT:
            main.wait_event(leaving.popleft()[0])
        copies = [_with_state_on(device, part) for part in batch]
        rule.update(copies, group, grad_scale)
        outward.wait_stream(main)
        with streams.stream(outward):
            for part, copy in zip(batch, copies, strict=True):
                for key in part.state.keys() - {"step"}:
                    part.state[key].copy_(copy.state[key], non_blocking=True)
        leaving.append((outward.record_event(), copies))
    main.wait_stream(outward)


def _with_state_on(device: torch.device, part: Part) -> Part:
    state = {key: tensor.to(device, non_blocking=True, copy=key != "step") for key, tensor in part.state.items()}
    return part._replace(state=state)


def _batches(rule: Rule, parts: Sequence[Part]) -> Iterator[list[Part]]:
    """The same parameters share a batch on every rank, since a rule may exchange them. Those of one shape adjoin."""
    batch: list[Part] = []
    held = 0.0
    for part in sorted(parts, key=lambda part: tuple(part.member.parameter.shape)):
        parameter = part.member.parameter
        size = part.state_itemsize * parameter.numel() / shard_count(parameter)
        if size > members.PIECE_BYTES and rule.can_split(part.member):
            yield from ([piece] for piece in part.pieces())
            continue
        if batch and held + size > members.PIECE_BYTES:
            yield batch
            batch, held = [], 0.0
        batch.append(part)
        held += size
    if batch:
        yield batch


@functools.cache
def _outward_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
