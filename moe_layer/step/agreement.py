"""How the ranks that train one model tell each other what they are about to do."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from moe_layer.nn.adopted import load_counters
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.ranks import from_every_rank

Agreement = Callable[[Any], list[Any]]  # takes this rank's value, and returns every rank's


def agreement_of(model: nn.Module) -> Agreement:
    """Copies of a whole model, as under DDP, exchange nothing within a pass, and so need not agree."""
    if not is_split(model):
        return _alone
    group = next(load_counters(model))[1].state.group
    if group is None or group.size() == dist.get_world_size():
        return from_every_rank
    return functools.partial(_within, group)


def _alone(value: Any) -> list[Any]:
    return [value]


def _within(group: dist.ProcessGroup, value: Any) -> list[Any]:
    """For a model on some of the ranks, such as a pipeline's stage. On NCCL this waits for the GPU."""
    values = [None] * group.size()
    dist.all_gather_object(values, value, group)
    return values
