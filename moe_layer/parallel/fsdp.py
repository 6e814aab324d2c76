"""`parallelize`: experts over a (dp, ep) mesh, and everything else over all ranks, with FSDP2."""

import functools
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils._pytree import tree_map_only

from moe_layer.core.checks import FLOATS, require, require_one_of
from moe_layer.nn.balance import router_states
from moe_layer.nn.blocks import checkpoint_blocks, find_blocks
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.parallel.context import check_cp_size, connect_context
from moe_layer.parallel.dispatch.connect import check_dispatch, connect
from moe_layer.parallel.fp32_unit import in_fp32_unit, shard_fp32_unit
from moe_layer.parallel.groups import expert_mesh, gather_with, join_ranks, world_mesh, world_size
from moe_layer.parallel.guards import guard
from moe_layer.parallel.materialize import materialize
from moe_layer.parallel.placement import DTensorPlacement, checked_experts, has_tied_experts, own_experts
from moe_layer.parallel.unrounded import trained_in_fp32, unrounded_tensors

Model = TypeVar("Model", bound=nn.Module)

Split = dict[nn.Parameter, nn.Parameter]  # by the whole parameter, so that tied matrices stay tied


def parallelize(
    model: Model,
    *,
    ep_size: int = 1,
    cp_size: int = 1,
    mesh: DeviceMesh | None = None,
    compute_dtype: torch.dtype | None = None,
    dispatch: str | None = None,
    activation_checkpointing: bool = False,
    max_rows: int | None = None,
    device: torch.device | str | None = None,
    init_weights: bool = True,
) -> Model:
    """Shards `model` in place and returns it. Call it on every rank, before building the optimizer.

    Every parameter becomes a DTensor with its old name and shape. Every gradient is the mean over ranks of each rank's
    loss, as with DDP. The default process group is started if need be, and the new groups get its timeout.

    Args:
        ep_size: how many ranks share one set of experts. It divides `num_experts` and the number of ranks.
        cp_size: how many neighbouring ranks split each sequence between them. They all pass the same batch, to a model
            from `hf.optimize`. It divides the attention heads and the number of ranks, whatever `ep_size` is.
        mesh: the ranks to shard over, as a one-dimensional `DeviceMesh`, such as the data-parallel axis of a mesh
            that has pipeline stages too. By default all ranks.
        dispatch: "counted" sends only the rows that are needed, and the host waits for their number in every layer.
            "fixed" has fixed shapes and no such wait, so that a layer compiles whole and replays in a CUDA graph.
            None is counted, until `Step` or `hf.optimize` takes the quicker one.
        compute_dtype: forward and backward use copies of the weights in this dtype. The master weights and the
            reduction of gradients keep the model's own, as does whatever transformers keeps in fp32.
        activation_checkpointing: backward recomputes each block.
        max_rows: the most rows that a rank accepts in one call of a layer. Beyond it, the rows with the least routing
            weight are dropped and counted. None: dropless.
        device: by default the model's GPU, or else the current GPU unless the process group is gloo.
        init_weights: False leaves the parameters of a model built on the meta device for a loader to fill.
    """
    check_dispatch(dispatch, max_rows)
    stacks = checked_experts(model, ep_size, max_rows, _checked_size(mesh))
    check_cp_size(cp_size, _checked_size(mesh))
    require_one_of("compute_dtype", compute_dtype, (None, *FLOATS))
    for name, flag in (("activation_checkpointing", activation_checkpointing), ("init_weights", init_weights)):
        require(isinstance(flag, bool), name, "True or False", flag)
    for name, parameter in model.named_parameters():
        require(parameter.ndim > 0, name, "at least one-dimensional for FSDP2", parameter.shape)

    if (tied := has_tied_experts(stacks)) and 1 < ep_size < _checked_size(mesh):
        raise ValueError(f"FSDP2 cannot gather tied experts for two layers: set ep_size to 1 or {_checked_size(mesh)}")

    device = join_ranks(model, mesh.device_type if device is None and mesh is not None else device)
    world, mesh = world_mesh(device) if mesh is None else mesh, expert_mesh(device, ep_size, within=mesh)
    blocks = find_blocks(model)
    if activation_checkpointing:
        checkpoint_blocks(model)
    connect(stacks, mesh, dispatch, max_rows)
    connect_context(model, world, cp_size)
    for state in router_states(model).values():
        state.group = world.get_group()

    has_forward = not isinstance(model, nn.ModuleList | nn.ModuleDict)
    in_fp32 = trained_in_fp32(model, compute_dtype)
    roots: list[nn.Module] = [model] if has_forward else blocks
    fp32_units = list(filter(None, (shard_fp32_unit(root, in_fp32, world) for root in roots)))
    unmanaged = set(in_fp32_unit(model))
    split: Split = {}
    for experts in stacks:
        _shard_experts(experts, mesh, device, compute_dtype, split if tied else {})  # else the whole is freed
        unmanaged.update(experts.parameters() if mesh["dp"].size() == 1 else _packed(experts))
    if world.size() == 1 and any(map(_packed, stacks)):  # memory is short, and FSDP2 would only copy these
        unmanaged.update(p for p in model.parameters() if not p.requires_grad and compute_dtype in (None, p.dtype))
    if compute_dtype is not None:  # FSDP2 would round these, such as a selection bias that is a frozen parameter
        frozen = unrounded_tensors(model, compute_dtype, trained=False).values()
        unmanaged.update(each for each in frozen if isinstance(each, nn.Parameter))
    stacked = {parameter for experts in stacks for parameter in experts.parameters()}
    units: list[nn.Module] = [*blocks, model] if has_forward else blocks
    for unit in units:
        _fully_shard(unit, world, compute_dtype, unmanaged, stacked)
        if compute_dtype is not None:
            unit.register_forward_pre_hook(functools.partial(_cast_inputs, compute_dtype), with_kwargs=True)
    if has_forward and ep_size > 1:
        _prefetch_ahead(blocks)
    if has_forward:
        model.register_forward_pre_hook(_gather_on_this_stream, prepend=True)
        model.register_forward_hook(functools.partial(_reshard_unless_backward_follows, [model, *fp32_units]))
    materialize(model, device, init_weights=init_weights)
    guard(model)
    for module in model.modules():
        module._was_parallelized = True  # type: ignore[assignment]
    return model


def unsharded_additions(model: nn.Module) -> list[str]:
    """Modules with weights to train that came after `parallelize`. No rank would average their gradients."""
    if not any(vars(module).get("_was_parallelized") for module in model.modules()):
        return []
    placed = {experts.lora for _, experts in routed_experts(model)}
    return [
        name
        for name, module in model.named_modules()
        if "_was_parallelized" not in vars(module) and module not in placed
        if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
    ]


def _gather_on_this_stream(root: Any, *_: Any) -> None:
    """Nothing can hide this all-gather. On FSDP2's own stream, its large buffer would stay reserved for that stream."""
    root.unshard()


def _reshard_unless_backward_follows(units: list[Any], *_: Any) -> None:
    """FSDP2 leaves its root gathered, and until backward `parameters()` yields copies that no optimizer may keep."""
    if not torch.is_grad_enabled():
        for unit in units:
            unit.reshard()


def _checked_size(mesh: DeviceMesh | None) -> int:
    if mesh is None:
        return world_size()
    require(isinstance(mesh, DeviceMesh) and mesh.ndim == 1, "mesh", "a one-dimensional DeviceMesh", mesh)
    return mesh.size()


def _shard_experts(
    experts: Experts, mesh: DeviceMesh, device: torch.device, dtype: torch.dtype | None, split: Split
) -> None:
    """An expert's gradient sums the losses of EP ranks, so it is divided by all ranks, not by the dp that hold it."""
    dp_size, ep_size = mesh.shape
    shard = functools.partial(_shard_stacks, mesh=mesh, device=device, dtype=dtype)
    experts.placement = DTensorPlacement(shard, dtype, 1 / ep_size) if dp_size == 1 else DTensorPlacement(shard)
    if ep_size > 1 or dp_size == 1 or _norms(experts):  # otherwise they are ordinary parameters of their block
        shard(experts, split=split)


def _shard_stacks(
    stacks: nn.Module, mesh: DeviceMesh, device: torch.device, dtype: torch.dtype | None, split: Split | None = None
) -> None:
    split = {} if split is None else split
    for module in stacks.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in split:
                own = DTensor.from_local(own_experts(parameter, mesh, device), mesh["ep"], [Shard(0)], run_check=False)
                split[parameter] = nn.Parameter(own, parameter.requires_grad)
            module.register_parameter(name, split[parameter])
    if mesh["dp"].size() == 1:
        return  # with nothing to gather or reduce, FSDP2 would only copy the weights and their gradients several times
    for module in (*_norms(stacks), stacks):
        cast_to, held = dtype if module is stacks else None, set(module.parameters())
        unit = _fully_shard(module, mesh["dp"], cast_to, _packed(module), held, reshard_after_forward=True)
        unit.set_gradient_divide_factor(mesh.size())
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
        if module is not stacks:
            gather_with(unit, stacks)


def _norms(stacks: nn.Module) -> list[nn.Module]:
    """A norm after each expert, which transformers keeps in fp32, and which so needs a unit of its own."""
    children = stacks.children() if isinstance(stacks, Experts) else ()
    return [child for child in children if child is not stacks.lora and list(child.parameters())]


def _packed(experts: nn.Module) -> set[nn.Parameter]:
    """Expert parallelism alone splits packed matrices. They are small, and so need no all-gather in every pass."""
    return {parameter for parameter in experts.parameters() if not parameter.is_floating_point()}


def _fully_shard(
    module: nn.Module,
    mesh: DeviceMesh,
    dtype: torch.dtype | None,
    ignored: set[nn.Parameter],
    stacked: set[nn.Parameter],
    **options: Any,
) -> FSDPModule:
    master = next((parameter.dtype for parameter in module.parameters() if parameter.requires_grad), None)
    # FSDP2's own cast of the inputs would round routing weights.
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=master if dtype else None, cast_forward_inputs=False)

    def even_split(parameter: nn.Parameter) -> Shard | None:
        """With fewer experts than ranks, a split by expert would leave ranks empty and pad what they gather."""
        if parameter not in stacked:
            return None
        shape = (parameter.to_local() if isinstance(parameter, DTensor) else parameter).shape
        return Shard(next((dim for dim, size in enumerate(shape) if size % mesh.size() == 0), 0))

    fully_shard(module, mesh=mesh, mp_policy=policy, shard_placement_fn=even_split, ignored_params=ignored, **options)
    return cast(FSDPModule, module)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A `Routing` is opaque to the tree, so its weights keep their precision."""
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs))


def _prefetch_ahead(blocks: list[nn.Module]) -> None:
    """Names the all-gathers to start early. Left to itself, FSDP2 counts on the host running ahead, which counted
    dispatch prevents, and in backward it gathers a block's experts only when they are needed."""
    units: list[Any] = [[module for module in block.modules() if isinstance(module, FSDPModule)] for block in blocks]
    for index, (block, *experts) in enumerate(units):
        block.set_modules_to_forward_prefetch(experts + blocks[index + 1 : index + 2])
        if index > 0:
            block.set_modules_to_backward_prefetch(units[index - 1])
