"""A checksum of a model's frozen weights, by which a checkpoint without them knows its base."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from moe_layer.core.boxes import Box
from moe_layer.hf.weights.skeleton import shares
from moe_layer.lora.peft_layers import plain_key
from moe_layer.parallel.ranks import from_every_rank


def digest_of_frozen(model: nn.Module, *, together: bool = True) -> str:
    """Covers every frozen value, alike in any layout and precision. With `together`, call it on every rank."""
    held, sums = shares(model), {}
    for key, parameter in model.named_parameters():
        # TRL freezes a copy of the adapter as its reference.
        if not parameter.requires_grad and ".lora_" not in key and not parameter.is_meta:
            local, box, _ = held[key]
            sums[plain_key(key), box] = sum(checksum(local[chunk.within(box)], chunk) for chunk in box.chunks())
    of_ranks = from_every_rank(sums) if together else [sums]
    # Of replicas the first counts. Under `Trainer`'s own FSDP, only rank 0 may have loaded the weights.
    distinct = {part: value for theirs in reversed(of_ranks) for part, value in theirs.items()}
    return digest((key, value) for (key, _), value in distinct.items())


def checksum(values: Tensor, box: Box) -> int:
    """The bits of each value in bf16, which holds any byte exactly, times odd numbers for its place.

    Modulo 2⁶⁴, the parts of a tensor add up.
    """
    total = values.bfloat16().view(torch.int16).long()
    for axis in reversed(box.ranges):
        total = (total * torch.arange(2 * axis.start + 1, 2 * axis.stop, 2, device=total.device)).sum(-1)
    return int(total)


def digest(checksums: Iterable[tuple[str, int]]) -> str:
    totals: dict[str, int] = defaultdict(int)
    for key, value in checksums:
        totals[key] = (totals[key] + value) % 2**64
    return hashlib.sha256(repr(sorted(totals.items())).encode()).hexdigest()[:16]
