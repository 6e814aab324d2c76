"""An optimizer's state in host memory. It visits the GPU for its update, a bounded amount at a time."""

import functools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from moe_layer.optim import members
from moe_layer.optim.members import Part
from moe_layer.optim.rules import Group, Rule
from moe_layer.parallel.clip import shard_count

_IN_FLIGHT = 2  # batches on the GPU: one arrives and is updated while the one before leaves
_BATCHES, _SMALLEST_BATCH_BYTES = 256, 2**24  # a small state usually belongs to a small GPU

Transfer = tuple[Tensor, Tensor]  # a tensor on the host, and its new value on the device


def staging_bytes(host_bytes: float, rule: Rule, *, restores_weights: bool) -> float:
    """What an update borrows of the GPU, unless one expert or one of Muon's dense matrices is larger."""
    return min(host_bytes, _IN_FLIGHT * _batch_bytes(host_bytes, rule)) * (1.5 if restores_weights else 1)


def update_from_host(rule: Rule, parts: Sequence[Part], group: Group, grad_scale: Tensor) -> None:
    """Applies `rule` to copies of the state on the device, and copies them back. The host does not wait."""
    device, streams = grad_scale.device, torch.get_device_module(grad_scale.device)
    main, outward = streams.current_stream(device), _outward_stream(device)
    leaving: deque[tuple[Any, list[Transfer]]] = deque()  # whose memory must not be reused until their event
    for batch in _batches(rule, parts):
        if len(leaving) == _IN_FLIGHT:
            main.wait_event(leaving.popleft()[0])
        transfers = _update_copies(rule, batch, group, grad_scale)
        outward.wait_stream(main)
        with streams.stream(outward):
            _send(transfers)
        leaving.append((outward.record_event(), transfers))
    main.wait_stream(outward)


def _update_copies(rule: Rule, batch: list[Part], group: Group, grad_scale: Tensor) -> list[Transfer]:
    copies = [_on_device(grad_scale.device, part) for part in batch]
    rule.update(copies, group, grad_scale)
    transfers = []
    for part, copy in zip(batch, copies, strict=True):
        transfers += [(tensor, copy.state[key]) for key, tensor in part.state.items() if key != "step"]
        if part.lent is not None:
            part.grad.copy_(copy.weight)
            transfers.append((part.lent.on_host, part.lent.round_(copy.weight)))
    return transfers


def _on_device(device: torch.device, part: Part) -> Part:
    state = {key: tensor.to(device, non_blocking=True, copy=key != "step") for key, tensor in part.state.items()}
    return part._replace(state=state, weight=part.weight if part.lent is None else part.lent.restored(), lent=None)


def _send(transfers: list[Transfer]) -> None:
    for on_host, on_device in transfers:
        on_host.copy_(on_device, non_blocking=True)


def _batches(rule: Rule, parts: Sequence[Part]) -> Iterator[list[Part]]:
    """The same parameters share a batch on every rank, since a rule may exchange them. Those of one shape adjoin."""
    batch: list[Part] = []
    held, most = 0.0, _batch_bytes(sum(map(_host_bytes, parts)), rule)
    for part in sorted(parts, key=lambda part: tuple(part.member.parameter.shape)):
        size = _host_bytes(part)
        if size > most and rule.can_split(part.member):
            of_state = most * part.state_itemsize // _host_itemsize(part) if rule.is_elementwise else None
            yield from ([piece] for piece in part.pieces(of_state))
            continue
        if batch and held + size > most:
            yield batch
            batch, held = [], 0.0
        batch.append(part)
        held += size
    if batch:
        yield batch


def _batch_bytes(host_bytes: float, rule: Rule) -> int:
    if not rule.is_elementwise:
        return members.PIECE_BYTES
    return min(members.PIECE_BYTES, max(int(host_bytes) // _BATCHES, _SMALLEST_BATCH_BYTES))


def _host_bytes(part: Part) -> float:
    """Of a rank, on average."""
    return _host_itemsize(part) * part.member.parameter.numel() / shard_count(part.member.parameter)


def _host_itemsize(part: Part) -> int:
    return part.state_itemsize + (0 if part.lent is None else part.lent.on_host.itemsize)


@functools.cache
def _outward_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()
