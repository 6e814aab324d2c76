"""`save_adapter` and `load_adapter`: between a model in any layout and a folder that stock PEFT reads and writes."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.lora import peft_format
from moe_layer.lora.peft_format import Factors
from moe_layer.lora.peft_layers import plain_key, unwrapped
from moe_layer.lora.updates import factor_keys, find_updates
from moe_layer.nn.experts import Experts
from moe_layer.nn.layer import moe_layers
from moe_layer.parallel.placement import global_state_dict, is_split, local_part
from moe_layer.parallel.ranks import failing_together, rank


def save_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Writes the adapters of the experts and of any other layers as one adapter for `PeftModel.from_pretrained`.

    Call it on every rank if the model is sharded; rank 0 writes.
    """
    model = unwrapped(model)
    check_complete(model)
    state, sharded = global_state_dict(model), is_split(model)
    writes = not sharded or rank() == 0

    def whole(key: str) -> Tensor:
        tensor = state[key]
        if tensor.is_meta:
            raise ValueError(f"{key} is on the meta device, and has no values to save")
        tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return tensor.to("cpu" if writes else "meta")

    factors = collect(model, whole)
    with failing_together(sharded):
        if writes:
            peft_format.write(Path(folder), model, factors, getattr(model, "name_or_path", None))


def collect(model: nn.Module, whole: Callable[[str], Tensor]) -> dict[str, Factors]:
    return {key: Factors(whole(u.a), whole(u.b), u.scale) for key, u in find_updates(model).items()}


def check_complete(model: nn.Module) -> None:
    """Raises unless the factors are all that training changes."""
    if not (factors := set(factor_keys(find_updates(model)))):
        raise ValueError("this model's experts have no adapter: call moe_layer.add_lora first")
    others = [key for key, p in model.named_parameters() if key not in factors and (p.requires_grad or ".lora_" in key)]
    others += [f"the selection bias of {name}" for name, layer in moe_layers(model) if layer.config.bias_update_rate]
    if others:
        raise ValueError(
            f"an adapter holds one plain LoRA and would lose {others[0]}, which trains too: save merged weights"
        )


def read_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> dict[str, Factors]:
    """The stored factors by their weight's key. Raises unless they fit `model`, which may be on the meta device."""
    stored = peft_format.read(Path(folder).expanduser(), model)
    _check_shapes(model, stored)
    return stored


def fill_adapters(inner: nn.Module, stored: dict[str, Factors]) -> None:
    """Gives a model's adapters the stored values. Raises, and changes nothing, if it has no room for them."""
    updates, state = find_updates(inner), global_state_dict(inner)
    for key, factors in stored.items():
        if key not in updates or updates[key].rank < factors.rank:
            held = f"rank {updates[key].rank}" if key in updates else "no adapter"
            raise ValueError(f"the adapter has rank {factors.rank} on {key}, where the model has {held}")
    for key, update in updates.items():
        local_part(state[update.starts_at_zero])[0].zero_()  # so further ranks add nothing, yet can learn
        if key in stored:
            a, b, scale = stored[key]
            _fill_corner(state[update.a], a)
            _fill_corner(state[update.b], b.double() * (scale / update.scale))


def stored_settings(model: nn.Module, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The keywords of `add_lora` that make room for an adapter in `model`, which may be on the meta device."""
    return settings_of(read_adapter(model, folder))


def settings_of(stored: dict[str, Factors]) -> dict[str, Any]:
    widest = max(stored.values(), key=lambda factors: factors.rank)
    modules = [key.removesuffix(".weight") for key, factors in stored.items() if factors.a.ndim == 2]
    return {"rank": widest.rank, "alpha": widest.scale * widest.rank, "modules": modules}


def _check_shapes(model: nn.Module, stored: dict[str, Factors]) -> None:
    shapes = {plain_key(key): list(tensor.shape) for key, tensor in global_state_dict(model).items()}
    for key, (a, b, _) in stored.items():
        owner = model.get_submodule(key.rpartition(".")[0])
        transposed = owner.config.transposed if isinstance(owner, Experts) else peft_format.is_embedding(owner)
        sizes = [b.shape[-2], a.shape[-1]]
        shape = [*a.shape[:-2], *(sizes[::-1] if transposed else sizes)]
        if shape != shapes.get(key):
            raise ValueError(f"the adapter is for a {key} of shape {shape}, and the model's is {shapes.get(key)}")


@torch.no_grad()
def _fill_corner(tensor: Tensor, values: Tensor) -> None:
    """Writes `values` at the start of each axis of a tensor that may be sharded."""
    local, region = local_part(tensor)
    mine = values[region]
    local[tuple(slice(size) for size in mine.shape)].copy_(mine)
