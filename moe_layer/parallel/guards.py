"""Refuses what would leave each rank of a sharded model with weights of its own, in training or in a file."""

import functools
from typing import Any
from weakref import WeakSet

import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

_MODELS: WeakSet[nn.Module] = WeakSet()
_CHECKED: WeakSet[Optimizer] = WeakSet()


def guard(model: nn.Module) -> None:
    """`model` has just been sharded."""
    for module in model.modules():
        if hasattr(type(module), "resize_token_embeddings"):
            vars(module)["resize_token_embeddings"] = functools.partial(_keep_the_size, module)
    if dist.get_world_size() > 1:
        _MODELS.add(model)
        _watch_optimizers()


def is_partitioned(model: nn.Module) -> bool:
    """Whether ZeRO 3 or the first FSDP holds the weights, and has left the parameters empty or flat."""
    return any(hasattr(each, "ds_id") or hasattr(each, "_fsdp_flattened") for each in model.parameters())


def refuse_partitioned(model: nn.Module) -> None:
    if is_partitioned(model):
        raise ValueError(
            "ZeRO 3 or FSDP 1 has partitioned this model's weights: save it with trainer.save_model(), or pass the "
            "gathered weights to model.save_pretrained as state_dict="
        )


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_refuse_unsharded_parameters)


def _refuse_unsharded_parameters(optimizer: Optimizer, *_: Any) -> None:
    """Runs before every optimizer's step, and looks at each only once."""
    if optimizer in _CHECKED:
        return
    plain = {each for group in optimizer.param_groups for each in group["params"] if not isinstance(each, DTensor)}
    for model in _MODELS if plain else ():
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and parameter in plain:
                raise ValueError(
                    f"{name} is not sharded with the rest of its model, so each rank would train a copy of its own: "
                    "add it before parallelize"
                )
    _CHECKED.add(optimizer)


def _keep_the_size(
    model: Any, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, *_: Any, **__: Any
) -> Any:
    """Scripts often ask for the size that the model already has."""
    embeddings = model.get_input_embeddings()
    rows = len(embeddings.weight)
    wanted = rows if new_num_tokens is None else new_num_tokens
    wanted += -wanted % (pad_to_multiple_of or 1)
    if wanted != rows:
        raise ValueError(
            f"a sharded model's vocabulary cannot change from {rows} to {wanted}: load the model without ep_size, call "
            "resize_token_embeddings, and then moe_layer.parallelize(model, ep_size=N)"
        )
    return embeddings
