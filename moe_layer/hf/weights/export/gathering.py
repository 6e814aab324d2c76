"""Brings any part of a sharded tensor together."""

import torch.distributed as dist
from torch import Tensor

from moe_layer.core.boxes import Box, fill_box
from moe_layer.hf.weights.skeleton import Share
from moe_layer.parallel.ranks import from_every_rank, host_group, rank


class Gatherer:
    """A `Fetch` that all ranks call in step.

    Rank 0 gets the values on the host, and the others an empty tensor. With `to_all`, all get them on the device.
    """

    def __init__(self, held: dict[str, Share], to_all: bool) -> None:
        self.held, self.to_all, self.group = held, to_all, host_group()
        self.holders: dict[str, dict[Box, int]] = {key: {} for key in held}
        for peer, boxes in enumerate(from_every_rank({key: share.box for key, share in held.items()}, self.group)):
            for key, box in boxes.items():
                self.holders[key].setdefault(box, peer)  # of replicas, the first

    def __call__(self, key: str, box: Box) -> Tensor:
        local = self.held[key].local
        shape = box.shape if self.to_all or rank() == 0 else (0,)
        values = local.new_empty(shape, device=local.device if self.to_all else "cpu")

        def receive(holder: tuple[Box, int], part: Box) -> Tensor | None:
            held, peer = holder
            if not (self.to_all or rank() in (0, peer)):
                return None
            passing = (
                local[part.within(held)].to(values.device).contiguous()
                if rank() == peer
                else values.new_empty(part.shape)
            )
            self._pass_on(passing, peer)
            return passing if values.numel() > 0 else None

        fill_box(values, box, ((held, (held, peer)) for held, peer in self.holders[key].items()), receive)
        return values

    def _pass_on(self, part: Tensor, holder: int) -> None:
        if self.to_all and dist.is_initialized():
            dist.broadcast(part, holder)
        elif holder != 0 and rank() == holder:
            dist.send(part, 0, self.group)
        elif holder != 0:
            dist.recv(part, holder, self.group)
