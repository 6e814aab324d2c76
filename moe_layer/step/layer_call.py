"""A call of a compiled layer, described so that it can be captured for any number of tokens."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from moe_layer.nn.router_state import RouterState
from moe_layer.parallel.placement import local_tensor


@dataclass(frozen=True, eq=False)
class Compiled:
    """A layer as the compiler sees it: tensors and sizes in, tensors out."""

    run: Callable[..., Sequence[Tensor]]
    serves: Callable[[int], bool]  # a number of tokens


class Sharding(NamedTuple):
    """What makes a DTensor of a rank's part."""

    mesh: DeviceMesh
    placements: tuple[Any, ...]
    shape: torch.Size
    stride: tuple[int, ...]


def sharding_of(tensor: Tensor) -> Sharding | None:
    is_sharded = isinstance(tensor, DTensor)
    return Sharding(tensor.device_mesh, tensor.placements, tensor.shape, tensor.stride()) if is_sharded else None  # type: ignore[attr-defined]


def with_sharding(part: Tensor, sharding: Sharding | None) -> Tensor:
    if sharding is None:
        return part
    mesh, placements, shape, stride = sharding
    return DTensor.from_local(part, mesh, placements, run_check=False, shape=shape, stride=stride)


class Staged(NamedTuple):
    """A tensor that differs from pass to pass. An axis of -1 has a place for each token."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    sharding: Sharding | None = None

    def shape_for(self, tokens: int) -> torch.Size:
        return torch.Size(tokens if size == -1 else size for size in self.shape)


@dataclass(frozen=True, eq=False)
class LayerCall:
    """One call of a compiled layer, for any number of tokens."""

    function: Compiled
    arguments: list[Tensor | Staged | None]  # None stands for the number of tokens
    balanced: Sequence[RouterState]  # its routers that have an auxiliary loss

    @classmethod
    def of(cls, function: Compiled, args: Sequence[Any], context: "CallContext") -> "LayerCall":
        def described(argument: Any) -> Tensor | Staged | None:
            if not isinstance(argument, Tensor):
                return None
            if id(argument) not in context.axes and not context.is_gathered(argument):
                return argument
            tokens = context.axes.get(id(argument))
            shape = tuple(-1 if axis == tokens else size for axis, size in enumerate(local_tensor(argument).shape))
            return Staged(shape, argument.dtype, argument.requires_grad, sharding_of(argument))

        return cls(function, list(map(described, args)), context.balanced)

    def key(self) -> Hashable:
        """Equal for two calls that one graph can serve."""
        return self.function, *(
            (local_tensor(each).data_ptr(), each.requires_grad) if isinstance(each, Tensor) else each
            for each in self.arguments
        )

    def run(self, tokens: int, tensors: Iterable[Tensor]) -> Sequence[Tensor]:
        remaining = iter(tensors)
        return self.function.run(*(tokens if each is None else next(remaining) for each in self.arguments))


class CallContext(NamedTuple):
    """What is known of a layer's call before the compiler flattens it."""

    axes: Mapping[int, int | None]  # for each of the layer's own arguments, by its id, the axis of the tokens
    is_gathered: Callable[[Tensor], bool]  # whether a tensor is a weight that lies somewhere else in each pass
    balanced: Sequence[RouterState]
