"""Settings of `Trainer` that would train or save one of our models wrongly."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from moe_layer.core.private_api import PrivateApiError
from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.lora.updates import find_updates
from moe_layer.parallel import global_state_dict
from moe_layer.parallel.placement import is_split
from moe_layer.parallel.unrounded import unrounded_tensors

# The modules of optimizers whose kernels or statistics need each tensor whole.
_NEED_WHOLE_TENSORS = ("bitsandbytes", "transformers.", "galore_torch", "apollo_torch", "lomo_optim")


def check_settings(trainer: Any) -> None:
    check_overrides(type(trainer))
    if is_split(trainer.model):
        _check_sharded(trainer)
    elif trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
        _check_own_engine(trainer)


def zero_stage(trainer: Any) -> int | None:
    return trainer.accelerator.state.deepspeed_plugin.zero_stage if trainer.is_deepspeed_enabled else None


def engine_partitions_weights(trainer: Any) -> bool:
    return trainer.is_fsdp_enabled or zero_stage(trainer) == 3


def rounded_by_engine(trainer: Any) -> tuple[torch.dtype, list[str]]:
    """The dtype to which `Trainer`'s own engine casts, and the parameters that the model keeps in fp32 all the same."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(trainer.accelerator.mixed_precision, torch.float32)
    kept = [unrounded_tensors(trainer.model, dtype, trained=trained) for trained in (True, False)]
    return dtype, [key for tensors in kept for key, tensor in tensors.items() if isinstance(tensor, nn.Parameter)]


def _check_own_engine(trainer: Any) -> None:
    model, instead = trainer.model, "shard the model with hf.from_pretrained(name, ep_size=N"
    if trainer.is_fsdp_enabled and trainer.accelerator.state.fsdp_plugin.fsdp_version == 1:
        raise ValueError(f"FSDP 1 flattens the weights, which we could then not save: use version 2, or {instead})")
    if find_updates(model) and not is_peft_model(model) and engine_partitions_weights(trainer):
        raise ValueError(
            f"Trainer's own FSDP and ZeRO-3 cannot save the experts' adapters. Leave them out, and {instead}, "
            "lora={...})"
        )
    _, rounded = rounded_by_engine(trainer)
    if rounded and (trainer.is_fsdp_enabled or zero_stage(trainer) == 0):
        engine = "FSDP" if trainer.is_fsdp_enabled else "ZeRO stage 0"
        raise ValueError(
            f"Trainer's own {engine} would round {rounded[0]}, which this model keeps in fp32. Leave it out, and "
            f"{instead})"
        )


def check_overrides(trainer_class: type) -> None:
    """Raises if the library has lost a method that our classes extend, because ours would then never be called."""
    classes = trainer_class.__mro__
    for place, owner in enumerate(classes):
        for name, method in vars(owner).items() if owner.__module__.startswith("moe_layer.") else ():
            calls_super = inspect.isfunction(method) and {"super", name} <= set(
                inspect.unwrap(method).__code__.co_names
            )
            if calls_super and not any(name in vars(each) for each in classes[place + 1 :]):
                raise PrivateApiError("transformers", f"Trainer has no {name}")


def _check_sharded(trainer: Any) -> None:
    model, args = trainer.model, trainer.args
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or args.parallelism_config is not None:
        raise ValueError(
            "this model is sharded already, so Trainer must not shard it: leave fsdp, deepspeed and "
            "parallelism_config out of its arguments and out of accelerate's config"
        )
    if args.fp16:
        raise ValueError("fp16=True would skip a step on some ranks of a sharded model and not on others: use bf16")
    if args.auto_find_batch_size:
        raise ValueError("auto_find_batch_size would restart one rank of a sharded model alone: set the batch size")
    if args.world_size != dist.get_world_size():
        raise ValueError(
            f"the model is sharded over {dist.get_world_size()} ranks, and Trainer sees {args.world_size}: start the "
            "script with torchrun, and on CPUs pass use_cpu=True"
        )
    _check_optimizer(trainer)
    tensors = global_state_dict(model)
    for key, parameter in model.named_parameters():
        tensor = tensors[key]
        if parameter.requires_grad and not isinstance(tensor, DTensor):
            raise ValueError(
                f"{key} was added after the model was sharded, so each rank would train a copy of its own. Add it "
                "before parallelize, or for LoRA pass lora={...} to hf.from_pretrained"
            )


def _check_optimizer(trainer: Any) -> None:
    if trainer.optimizer is not None:
        kind = type(getattr(trainer.optimizer, "optimizer", trainer.optimizer))  # accelerate wraps it
    else:
        kind, _ = trainer.optimizer_cls_and_kwargs or trainer.get_optimizer_cls_and_kwargs(trainer.args, trainer.model)
    if any(each.__module__.startswith(_NEED_WHOLE_TENSORS) for each in getattr(kind, "__mro__", ())):
        raise ValueError(
            f"{kind.__module__.partition('.')[0]}'s {kind.__name__} cannot train a sharded model. For state of 2 bytes "
            'a parameter, pass optimizers=(moe_layer.optim.AdamW(model, precision="lean"), None) and leave optim out'
        )
