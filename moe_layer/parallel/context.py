"""Context parallelism: the ranks that split each sequence between them, and what they exchange.

Outside attention a rank has all heads of a run of the tokens, and inside it some heads of all the tokens. Every
exchange is one op, an all-to-all of equal slots. It is its own derivative, and its sizes follow from shapes alone, so a
layer compiles whole and replays in a CUDA graph.
"""

import itertools
import math
import weakref
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from moe_layer.core.checks import require, require_int
from moe_layer.parallel.groups import new_group_beside_others, uses_nccl
from moe_layer.parallel.wire import Arrival, GroupWire

SPLITS_SEQUENCES = "_splits_sequences"  # an attribute of the module that does so

_BY_NUMBER: "weakref.WeakValueDictionary[int, ContextRanks]" = weakref.WeakValueDictionary()
_BY_MODULE: "weakref.WeakKeyDictionary[nn.Module, ContextRanks]" = weakref.WeakKeyDictionary()
_NUMBERS = itertools.count()


class SwappingWire(Protocol):
    def swap(self, slots: Tensor) -> Arrival:
        """Starts sending `slots[r]` to each rank r. What arrives shares no memory with `slots`."""


class ContextRanks:
    """Rank r holds the r-th equal run of each sequence's tokens. S is a sequence's length, and T a run's."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.wire: SwappingWire = GroupWire(group)
        self.rank, self.size = group.rank(), group.size()
        number = next(_NUMBERS)
        _BY_NUMBER[number] = self
        self._handle = torch.tensor(number, device="cpu")  # by which the op finds this object

    def gather(self, x: Tensor) -> Tensor:
        """Every rank's `x`, stacked. Its gradient is the sum of all ranks' gradients for it."""
        return _swap(x.expand(self.size, *x.shape).contiguous(), self._handle)

    def sum(self, x: Tensor) -> Tensor:
        return self.gather(x).sum(0)

    def whole(self, x: Tensor) -> Tensor:
        """From [B, T, ...] to [B, S, ...]."""
        return self.gather(x).transpose(0, 1).flatten(1, 2)

    def preceding(self, x: Tensor, tokens: int) -> Tensor:
        """Of [B, T, ...], so many tokens before this rank's first. Rank 0 gets the sequence's last ones."""
        return self.gather(x[:, x.shape[1] - tokens :])[self.rank - 1]

    def to_heads(self, *tensors: Tensor) -> list[Tensor]:
        """From [B, T, heads, ...] to [B, S, this rank's heads, ...], in one exchange of their widest dtype.

        Where several ranks' query heads share a key head, each of them gets a copy.
        """
        parts = [self._with_copies(x).unflatten(2, (self.size, -1)).movedim(2, 0) for x in tensors]
        arrived = _swap(torch.cat([part.flatten(3) for part in parts], 3), self._handle).transpose(0, 1).flatten(1, 2)
        pieces = arrived.split([math.prod(part.shape[3:]) for part in parts], 2)
        pairs = zip(pieces, parts, strict=True)
        return [piece.unflatten(2, part.shape[3:]).to(part.dtype).contiguous() for piece, part in pairs]

    def to_tokens(self, x: Tensor) -> Tensor:
        """From [B, S, this rank's heads, ...] to [B, T, heads, ...]."""
        slots = x.unflatten(1, (self.size, x.shape[1] // self.size)).transpose(0, 1).contiguous()
        return _swap(slots, self._handle).movedim(0, 2).flatten(2, 3)

    def own_heads(self, x: Tensor) -> Tensor:
        """Of a weight with one entry for each head."""
        return x.unflatten(0, (self.size, -1))[self.rank]

    def require_divides(self, heads: int) -> None:
        if heads % self.size:
            raise ValueError(f"context parallelism over {self.size} ranks cannot share out a layer's {heads} heads")

    def _with_copies(self, x: Tensor) -> Tensor:
        copies = self.size // math.gcd(x.shape[2], self.size)
        return x if copies == 1 else x.repeat_interleave(copies, 2)


def check_cp_size(cp_size: int, ranks: int) -> None:
    require_int("cp_size", cp_size, 1)
    require(ranks % cp_size == 0, "cp_size", f"a divisor of the number of ranks ({ranks})", cp_size)


def connect_context(model: nn.Module, world: DeviceMesh, cp_size: int) -> None:
    """Neighbouring ranks share their sequences, so that the exchanges stay inside a node."""
    if cp_size == 1:
        return
    device = torch.device(world.device_type)
    # Naming the backend gives another group than FSDP2's, behind whose all-gathers the exchanges would have to wait.
    options = {"backend": "nccl"} if uses_nccl(world.get_group(), device) else {}
    ranks = ContextRanks(new_group_beside_others(world.mesh.view(-1, cp_size).tolist(), device, **options))
    _BY_MODULE.update(dict.fromkeys(model.modules(), ranks))
    model.register_forward_pre_hook(_refuse_training_unsplit)


def context_of(model: nn.Module) -> ContextRanks | None:
    """None unless the model was sharded with a `cp_size` above 1."""
    return next((_BY_MODULE[module] for module in model.modules() if module in _BY_MODULE), None)


def _refuse_training_unsplit(model: nn.Module, args: Any) -> None:
    trains = model.training and torch.is_grad_enabled()
    if trains and not any(vars(module).get(SPLITS_SEQUENCES) for module in model.modules()):
        raise ValueError("cp_size needs a transformers model on the fast path: call moe_layer.hf.optimize(model)")


@torch.library.custom_op("moe_layer::swap_context", mutates_args=())
def _swap(slots: Tensor, handle: Tensor) -> Tensor:
    """Sends `slots[r]` to each rank r, and returns what each has sent here."""
    return _BY_NUMBER[int(handle)].wire.swap(slots)()


def _keep_handle(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.handle = inputs[1]


_swap.register_fake(lambda slots, handle: slots.new_empty(slots.shape))
_swap.register_autograd(lambda ctx, grad: (_swap(grad, ctx.handle), None), setup_context=_keep_handle)
