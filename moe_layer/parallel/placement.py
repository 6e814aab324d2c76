"""Which part of each tensor a rank holds, and the split of the experts that both engines start from."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

from moe_layer.core.checks import require, require_int
from moe_layer.core.private_api import private_api_of
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.placement import Placement


def local_part(tensor: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
    """This rank's part of a tensor, sharing its memory, and where that lies in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor.detach(), tuple(slice(0, size) for size in tensor.shape)
    with torch.no_grad():
        local = tensor.to_local().detach()
    (chunk,) = tensor.__create_chunk_list__()  # what torch.distributed.checkpoint asks
    return local, tuple(slice(start, start + size) for start, size in zip(chunk.offsets, local.shape, strict=True))


@torch.no_grad()
@private_api_of("torch")
def repoint_(tensor: Tensor, memory: Tensor) -> None:
    """Makes this rank's part of `tensor` a view of `memory`, for everyone who holds `tensor`."""
    part = tensor._local_tensor if isinstance(tensor, DTensor) else tensor  # `to_local` may return another object
    part.set_(memory.untyped_storage(), memory.storage_offset(), memory.shape, memory.stride())


def local_tensor(tensor: Tensor) -> Tensor:
    """The same part without its place, which is quicker."""
    if not isinstance(tensor, DTensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def global_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """`model.state_dict()` with the names and shapes of the unsharded model, under either engine.

    Whatever is split over ranks is a DTensor, so experts are known by their global numbers. The values share the
    model's memory. Under DeepSpeed, pass the model, not the engine. After `rebalance`, call it on every rank: it puts
    the experts back in order.
    """
    state = model.state_dict()
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Experts) and isinstance(module.placement, SlicePlacement):
            for name, parameter in module.named_parameters(prefix):
                state[name] = module.placement.as_global(parameter)
    return state


def as_global(experts: Experts, tensor: Tensor) -> Tensor:
    """One of the module's tensors as that of all E experts, under either engine."""
    sliced = isinstance(experts.placement, SlicePlacement) and isinstance(tensor, nn.Parameter)
    return experts.placement.as_global(tensor) if sliced else tensor  # type: ignore[attr-defined]


def mesh_of(experts: Experts) -> DeviceMesh | None:
    """The ranks that hold these experts, with an axis "ep". None at EP 1."""
    meshes = [getattr(as_global(experts, parameter), "device_mesh", None) for parameter in experts.parameters()]
    split = [mesh for mesh in meshes if mesh and "ep" in (mesh.mesh_dim_names or ()) and mesh["ep"].size() > 1]
    return max(split, key=DeviceMesh.size, default=None)


class SlicePlacement(Placement):
    """Each parameter is a plain tensor of this rank's experts. The engine keeps its copies on other ranks equal."""

    takes_additions = False

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def as_global(self, parameter: Tensor) -> DTensor:
        return DTensor.from_local(parameter.detach(), self.mesh, [Replicate(), Shard(0)], run_check=False)

    def local_part(self, parameter: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
        return local_part(self.as_global(parameter))

    def optimizers(self) -> list[torch.optim.Optimizer]:
        """The engine's, if their state is by parameter."""
        return []

    def partitioned_state(self, parameter: Tensor) -> list[AbstractContextManager[Tensor]]:
        """Whatever else the engine keeps for a parameter. Each lends a tensor of its shape, to be changed in place."""
        return []


class DTensorPlacement(Placement):
    """Each parameter is a DTensor of all E experts. The operand is cast to `dtype`, and its gradient scaled."""

    def __init__(
        self, shard: Callable[[nn.Module], None], dtype: torch.dtype | None = None, grad_scale: float = 1.0
    ) -> None:
        self.shard, self.dtype, self.grad_scale = shard, dtype, grad_scale

    def place(self, addition: nn.Module) -> None:
        self.shard(addition)

    def stored(self, parameter: Tensor) -> Tensor:
        return parameter.to_local() if isinstance(parameter, DTensor) else parameter

    def operand(self, parameter: Tensor, *, cast: bool = True) -> Tensor:
        local = self.stored(parameter)
        dtype = self.dtype if cast and self.dtype else local.dtype
        return local.to(dtype) if self.grad_scale == 1 else _CastAndScaleGrad.apply(local, dtype, self.grad_scale)

    def local_part(self, parameter: Tensor) -> tuple[Tensor, tuple[slice, ...]]:
        return local_part(parameter)


class _CastAndScaleGrad(torch.autograd.Function):
    """Backward scales in the same pass that casts the gradient to the master weights' dtype."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
        ctx.dtype, ctx.scale = weight.dtype, scale
        return weight.view_as(weight) if dtype == weight.dtype else weight.to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        # A one-element tensor, unlike a number, makes the product run in its own dtype.
        return grad * grad.new_full((1,), ctx.scale, dtype=ctx.dtype), None, None


def checked_experts(model: nn.Module, ep_size: int, max_rows: int | None, ranks: int) -> list[Experts]:
    """Checks a layout before anything is changed or sent, so that all ranks raise at once."""
    require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
    require_int("ep_size", ep_size, 1)
    require(ranks % ep_size == 0, "ep_size", f"a divisor of the number of ranks ({ranks})", ep_size)
    if max_rows is not None:
        require_int("max_rows", max_rows, 1)
        require(ep_size > 1, "max_rows", "None at ep_size=1, where no row travels (see capacity_factor)", max_rows)
    stacks = dict(routed_experts(model))
    expected = "a module that holds a MoELayer (moe_layer.hf.swap puts them into a transformers model)"
    require(bool(stacks), "model", expected, type(model).__name__)
    if any(isinstance(module, FSDPModule | DistributedDataParallel) for module in model.modules()) or is_split(model):
        raise ValueError("model is already sharded or wrapped for data parallelism: pass the plain model, once")
    for name, experts in stacks.items():
        holder, _, child = name.rpartition(".")
        if child == "base_layer":
            raise ValueError(f"the experts {holder} must be free of PEFT's adapters (use moe_layer.add_lora)")
        E, where = experts.config.num_experts, f" in {holder}" if holder else ""
        require(E % ep_size == 0, "ep_size", f"a divisor of num_experts ({E}{where})", ep_size)
        for key, parameter in experts.named_parameters(name):
            require(parameter.shape[:1] == (E,), key, f"stacked over the {E} experts", list(parameter.shape))
    return list(stacks.values())


def own_experts(parameter: Tensor, mesh: DeviceMesh, device: torch.device) -> Tensor:
    """A copy of this rank's run of experts, so that the rest can be freed. A meta tensor stays one."""
    mine = parameter.detach().chunk(mesh["ep"].size())[mesh.get_local_rank("ep")]
    return mine.to("meta" if mine.is_meta else device, copy=mesh["ep"].size() > 1).contiguous()


def is_split(model: nn.Module) -> bool:
    return any(isinstance(module, Experts) and type(module.placement) is not Placement for module in model.modules())


def has_tied_experts(stacks: list[Experts]) -> bool:
    held = [parameter for experts in stacks for parameter in experts.parameters()]
    return len(set(held)) < len(held)
