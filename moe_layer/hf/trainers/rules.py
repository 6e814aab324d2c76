"""Settings of `Trainer` that would train or save one of our models wrongly."""

from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from moe_layer.lora.peft_layers import is_peft_model
from moe_layer.lora.updates import find_updates
from moe_layer.parallel import global_state_dict
from moe_layer.parallel.placement import is_split


def check_settings(trainer: Any) -> None:
    model = trainer.model
    if is_split(model):
        _check_sharded(trainer)
    elif find_updates(model) and not is_peft_model(model):
        zero_3 = trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
        if trainer.is_fsdp_enabled or zero_3:
            raise ValueError(
                "Trainer's own FSDP and ZeRO-3 cannot save the experts' adapters. Leave them out, and shard the model "
                "with hf.from_pretrained(name, ep_size=N, lora={...})"
            )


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
    tensors = global_state_dict(model)
    for key, parameter in model.named_parameters():
        tensor = tensors[key]
        if parameter.requires_grad and not isinstance(tensor, DTensor):
            raise ValueError(
                f"{key} was added after the model was sharded, so each rank would train a copy of its own. Add it "
                "before parallelize, or for LoRA pass lora={...} to hf.from_pretrained"
            )
