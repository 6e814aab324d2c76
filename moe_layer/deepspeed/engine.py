"""Expert parallelism under the real DeepSpeed engine. The only file that touches DeepSpeed's private API.

DeepSpeed reduces a parameter that is tagged as an expert's over the ranks that hold the same experts, and divides by
all ranks itself, so nothing is scaled here.
"""

import math
import os
from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.tensor_parallel.init_utils import load_ds_config
from deepspeed.utils import groups
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from moe_layer.core.checks import require
from moe_layer.deepspeed.fp32 import Fp32Parameters
from moe_layer.deepspeed.placement import DeepSpeedPlacement
from moe_layer.deepspeed.rules import check_config, check_training_objects, parameter_dtype
from moe_layer.nn.blocks import checkpoint_blocks
from moe_layer.nn.experts import Experts
from moe_layer.parallel.clip import clip_shards_
from moe_layer.parallel.dispatch.connect import check_dispatch, connect
from moe_layer.parallel.groups import expert_mesh, join_ranks, world_size
from moe_layer.parallel.materialize import materialize
from moe_layer.parallel.placement import checked_experts, own_experts
from moe_layer.parallel.rebalancing.migration import restore_order
from moe_layer.parallel.startup.devices import local_gpu
from moe_layer.parallel.timeouts import default_timeout
from moe_layer.parallel.unrounded import keeping_unrounded

_LAYOUT_KEY, _LAYOUT_VERSION = "moe_layer", 1


def initialize(
    model: nn.Module,
    *,
    config: dict[str, Any] | str | os.PathLike[str],
    ep_size: int = 1,
    optimizer: Any = None,
    model_parameters: Iterable[Any] | None = None,
    lr_scheduler: Any = None,
    dispatch: str = "counted",
    activation_checkpointing: bool = False,
    max_rows: int | None = None,
    init_weights: bool = True,
    **options: Any,
) -> tuple[Any, Any, Any, Any]:
    """Splits the experts of `model` in place, and returns DeepSpeed's engine, optimizer, data loader and scheduler.

    Call it on every rank, instead of `parallelize`, whose arguments of the same names it shares. The others are
    `deepspeed.initialize`'s. Each expert parameter stays the same object and shrinks to this rank's E / EP experts.
    Expert parameters get parameter groups of their own, so pass a scheduler as a function of the optimizer.
    """
    check_dispatch(dispatch, max_rows)
    stacks = checked_experts(model, ep_size, max_rows, world_size())
    require(isinstance(config, dict | str | os.PathLike), "config", "a dict or the path of a JSON file", config)
    settings = load_ds_config(config if isinstance(config, dict) else os.fspath(config))
    check_config(settings, options, model)
    check_training_objects(optimizer, lr_scheduler)

    device = join_ranks(model, "cpu" if get_accelerator().device_name() == "cpu" else local_gpu())
    mesh, group_name = _expert_groups(device, ep_size)
    if activation_checkpointing:
        checkpoint_blocks(model)
    connect(stacks, mesh, dispatch, max_rows)
    placement = DeepSpeedPlacement(mesh)
    for experts in stacks:
        experts.placement = placement
    for parameter in nn.ModuleList(stacks).parameters():  # a tied one once
        parameter.grad, parameter.data = None, own_experts(parameter, mesh, device)
    materialize(model, device, init_weights=init_weights)
    for experts in stacks:
        for parameter in experts.parameters():
            vars(parameter).update(allreduce=False, group_name=group_name)

    if isinstance(optimizer, Optimizer):
        param_groups = optimizer.param_groups[:] = _split_groups(optimizer.param_groups)
    else:
        param_groups = _split_groups(model.parameters() if model_parameters is None else model_parameters)
    # ZeRO refuses a model with MoE layers and no expert to train. It learns of frozen ones afterwards.
    if any(group.get("moe") for group in param_groups):
        _mark(stacks, group_name)
    in_fp32 = Fp32Parameters(model, parameter_dtype(settings))
    with keeping_unrounded(model, parameter_dtype(settings)):
        engine, *rest = deepspeed.initialize(
            model=model,
            config=settings,
            optimizer=optimizer,
            model_parameters=param_groups,
            lr_scheduler=lr_scheduler,
            **options,
        )
    _mark(stacks, group_name)
    engine.has_moe_layers, engine.num_experts = True, [experts.config.num_experts for experts in stacks]
    engine.__class__, engine.ep_size, engine.in_fp32 = _Engine, ep_size, in_fp32
    in_fp32.connect(engine.optimizer)
    if ep_size > 1:
        placement.engine = engine
        for experts in stacks:
            placement.show_all_experts(experts)
    return engine, *rest


def _expert_groups(device: torch.device, ep_size: int) -> tuple[DeviceMesh, str]:
    """Has DeepSpeed create its groups, and returns them as a mesh, with the name that it knows them by."""
    if dist.get_world_size() == 1:
        os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed insists on it, with no launcher too
    if device.type == "cpu":
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it takes minutes to compile
    deepspeed.init_distributed()
    groups._create_expert_and_data_parallel(ep_size)
    name = f"ep_size_{ep_size}"
    mesh_groups = [groups._get_expert_data_parallel_group(name), groups._get_expert_parallel_group(name)]
    for group in (*mesh_groups, groups._clone_world_group()):
        group.set_timeout(default_timeout())
    return expert_mesh(device, ep_size, mesh_groups), name


def _split_groups(parameters: Iterable[Any]) -> list[dict[str, Any]]:
    """Moves each group's experts to groups of their own, with the same options."""
    given = list(parameters)
    split = []
    for group in given if given and isinstance(given[0], dict) else [{"params": given}]:
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        trainable = [parameter for parameter in members if parameter.requires_grad]
        # One at a time, because DeepSpeed merges groups that have the same name.
        split += split_params_into_different_moe_groups_for_optimizer({"name": "dense", **group, "params": trainable})
    split = [group for group in split if group["params"]]
    require(bool(split), "model_parameters", "at least one trainable parameter", split)
    return split


def _mark(stacks: list[Experts], group_name: str) -> None:
    for experts in stacks:
        experts.add_module("deepspeed_marker", _Marker(experts, group_name))


class _Marker(MoE):
    """Stands for one layer's experts, which DeepSpeed looks for by this base class. It owns no tensor."""

    def __init__(self, experts: Experts, group_name: str) -> None:
        nn.Module.__init__(self)
        self.stacked = dict(experts.named_parameters())
        self.num_experts, self.num_local_experts = experts.config.num_experts, len(experts.down_proj)
        self.expert_group_name = group_name

    def set_deepspeed_parallelism(self, *_: Any) -> None:
        """The groups exist already."""

    def state_dict(self, *, destination: dict[str, Tensor] | None = None, **_: Any) -> dict[str, Tensor]:
        """Adds nothing to the model's. Asked directly, it lists the experts, which DeepSpeed saves by global number."""
        if destination is not None:
            return destination
        return {
            self.key(expert, name): stack[expert].detach()
            for name, stack in self.stacked.items()
            for expert in range(self.num_local_experts)
        }

    def restack(self, state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
        """Takes the entries that `state_dict` gave out of `state`, and returns them stacked again."""
        experts = range(self.num_local_experts)
        return {
            name: torch.stack([state.pop(f"{prefix}.{self.key(expert, name)}") for expert in experts])
            for name in self.stacked
        }

    @staticmethod
    def key(local_expert: int, name: str) -> str:
        return f"deepspeed_moe.experts.deepspeed_experts.{local_expert}.{name}"


class _Engine(DeepSpeedEngine):
    """DeepSpeed's engine, less the places where it would take one rank's experts for all."""

    ep_size: int
    in_fp32: Fp32Parameters
    holds_gradients = False  # from a step's first backward to its update
    _loads_optimizer = True

    def allreduce_gradients(self, *args: Any, **kwargs: Any) -> None:
        self.holds_gradients = True
        super().allreduce_gradients(*args, **kwargs)

    def link_optimizer_state(self) -> None:
        """ZeRO only shows each parameter its state at a step, and it may have been loaded since."""
        self.optimizer._relink_hp_params_optimizer_state()

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        restore_order(self.module)  # only some ranks would ask the module for its state
        return super().save_checkpoint(*args, **kwargs)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        restore_order(self.module)
        loaded = super().load_checkpoint(*args, **kwargs)
        self.in_fp32.read_masters()
        return loaded

    def _take_model_step(self, lr_kwargs: Any) -> None:
        self.holds_gradients = False
        if self.zero_optimization():
            super()._take_model_step(lr_kwargs)
            return self.in_fp32.read_masters()
        # At stage 0 DeepSpeed leaves the experts out of the norm in 16 bits. In fp32 it keeps none, and skips no step.
        shards = [(p.grad, self.ep_size if is_moe_param(p) else 1) for p in self.parameters() if p.grad is not None]
        norm = clip_shards_(shards, self.gradient_clipping() or math.inf, dist.get_world_size(), self.device).item()
        if self.optimizer is self.basic_optimizer:
            self.optimizer.overflow = not math.isfinite(norm)
            if self.optimizer.overflow:
                self.zero_grad()  # optimizers pass over parameters with no gradient
        else:
            norm /= self._get_optimizer_loss_scale()
        super()._take_model_step(lr_kwargs)
        self._global_grad_norm = norm

    def clip_fp32_gradients(self) -> None:
        """`_take_model_step` has done it."""

    def _get_non_moe_state_dict(self, full_state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        for name in self._expert_keys():
            full_state_dict.pop(name, None)
        return full_state_dict

    def _common_checkpoint_state(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        layout = {"version": _LAYOUT_VERSION, "ep_size": self.ep_size, "world_size": dist.get_world_size()}
        return {**super()._common_checkpoint_state(*args, **kwargs), _LAYOUT_KEY: layout}

    def _get_zero_frozen_param_attributes(self, attr_func: Any) -> dict[str, Any]:
        """Frozen experts are in their own files like the others. Here, rank 0's would be restored on every rank."""
        saved = super()._get_zero_frozen_param_attributes(attr_func)
        return self._get_non_moe_state_dict(saved)

    def _load_checkpoint(self, *args: Any, load_module_only: bool = False, **kwargs: Any) -> Any:
        self._loads_optimizer = not load_module_only and (self.zero_optimization() or kwargs["load_optimizer_states"])
        return super()._load_checkpoint(*args, load_module_only=load_module_only, **kwargs)

    def load_module_state_dict(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        self._check_layout(checkpoint.pop(_LAYOUT_KEY, None))
        state, frozen = checkpoint["module"], checkpoint.get("frozen_param_fragments")
        stacks: dict[Tensor, Tensor] = {}
        for prefix, marker in self.module.named_modules():
            if isinstance(marker, _Marker):
                stacks.update({marker.stacked[name]: stack for name, stack in marker.restack(state, prefix).items()})
        restored = {name: stacks[parameter] for name, parameter in self._expert_keys().items()}
        state.update(restored)
        if frozen is not None:
            frozen.update(restored)
        super().load_module_state_dict(checkpoint, *args, **kwargs)

    def save_16bit_model(self, *args: Any, **kwargs: Any) -> bool:
        if self.ep_size > 1:
            raise RuntimeError(
                "save_16bit_model would write rank 0's experts alone: use save_checkpoint, "
                "moe_layer.hf.save_pretrained or moe_layer.parallel.global_state_dict"
            )
        return super().save_16bit_model(*args, **kwargs)

    def _expert_keys(self) -> dict[str, Tensor]:
        return {name: p for name, p in self.module.named_parameters(remove_duplicate=False) if is_moe_param(p)}

    def _check_layout(self, layout: dict[str, int] | None) -> None:
        if layout is None or layout["version"] > _LAYOUT_VERSION:
            raise ValueError("this checkpoint was not written by moe_layer.deepspeed, or comes from a later release")
        saved, now = (layout["ep_size"], layout["world_size"]), (self.ep_size, dist.get_world_size())
        if self._loads_optimizer and saved != now:
            raise ValueError(
                f"this checkpoint's optimizer state is for ep_size={saved[0]} on {saved[1]} ranks, and cannot be "
                f"loaded at ep_size={now[0]} on {now[1]}: resume in its layout, or pass load_module_only=True"
            )
