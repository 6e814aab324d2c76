"""Between the adapters of a model in any layout and a folder that stock PEFT, or an inference engine, reads."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from moe_layer.core.checks import require
from moe_layer.lora import peft_format
from moe_layer.lora.base import AdapterBase, base_of
from moe_layer.lora.peft_format import StoredAdapter
from moe_layer.lora.peft_layers import plain_key, unwrapped
from moe_layer.lora.updates import Factors, factor_keys, find_updates
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.nn.layer import moe_layers
from moe_layer.nn.packed import packed_experts, plain_shape
from moe_layer.parallel.guards import refuse_partitioned
from moe_layer.parallel.placement import global_state_dict, is_split, local_part
from moe_layer.parallel.ranks import failing_together, from_every_rank, rank

DROPPABLE = ("selection_bias", "capacity_factor", "config", "base")


def save_adapter(
    model: nn.Module, folder: str | os.PathLike[str], *, by_expert: bool = False, drop: Collection[str] = ()
) -> None:
    """Writes the adapters of the experts and of any other layers as one adapter for `PeftModel.from_pretrained`.

    Call it on every rank if the model is sharded; rank 0 writes. Frozen weights that differ from the base's, as after
    the vocabulary has grown, are saved with the adapter.

    Args:
        by_expert: writes each expert's factors under its published names, as vLLM and SGLang read them.
        drop: what to leave out although an adapter cannot hold it: "selection_bias", "capacity_factor", or "config"
            for any setting that differs from the base's. "base" goes without a base that can no longer be read.
    """
    AdapterExport(model, drop).save(Path(folder), by_expert=by_expert)


class AdapterExport:
    """A live model's adapters. Building one raises unless they, with their base, would give back the model."""

    def __init__(self, model: nn.Module, drop: Collection[str] = ()) -> None:
        require(not isinstance(drop, str) and set(drop) <= set(DROPPABLE), "drop", f"a list out of {DROPPABLE}", drop)
        self.model = model = unwrapped(model)
        refuse_partitioned(model)
        _check_only_factors_train(model, drop)
        with failing_together(is_split(model)):
            self.base = base_of(model)
            self.base.check_settings(drop)
        left_out = tuple({"selection_bias"}.intersection(drop))
        self.changed = [key for key in self.base.changed_tensors() if not key.endswith(left_out)]
        missing = from_every_rank(self.base.missing) if is_split(model) else [self.base.missing]
        self.missing_base = None if "base" in drop else next(filter(None, missing), None)
        stacks = tuple(f"{name}." for name, _ in routed_experts(model))
        if of_experts := [key for key in self.changed if key.startswith(stacks)]:
            raise ValueError(
                f"an adapter would lose {of_experts[0]}, which differs from {self.base.name}: save merged weights"
            )

    def save(self, folder: Path, *, by_expert: bool = False) -> None:
        state, sharded = global_state_dict(self.model), is_split(self.model)
        writes = not sharded or rank() == 0

        def whole(key: str) -> Tensor:
            tensor = state[key]
            if tensor.is_meta:
                raise ValueError(f"{key} is on the meta device, and has no values to save")
            tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
            return tensor.to("cpu" if writes else "meta")

        adapter = StoredAdapter(collect(self.model, whole), {key: whole(key) for key in self.changed})
        with failing_together(sharded):
            if writes:
                write_adapter(folder, self.base, adapter, by_expert=by_expert)
        if self.missing_base:  # only now, since the process may hold the one copy of what was trained
            raise OSError(
                f"{folder} has the adapter, and not any frozen weight or setting that was changed, because "
                f"{self.missing_base}. Save merged weights; or, if there is none, pass drop=['base']"
            )


def write_adapter(folder: Path, base: AdapterBase, adapter: StoredAdapter, *, by_expert: bool) -> None:
    (peft_format.write_by_expert if by_expert else peft_format.write)(folder, base, adapter)


def collect(model: nn.Module, whole: Callable[[str], Tensor]) -> dict[str, Factors]:
    """Every adapter's factors by their weight's key. `whole` gives a tensor by its state-dict key."""
    return {key: Factors(whole(u.a), whole(u.b), u.scale) for key, u in find_updates(model).items()}


def _check_only_factors_train(model: nn.Module, drop: Collection[str]) -> None:
    if not (factors := set(factor_keys(find_updates(model)))):
        raise ValueError("this model has no adapter: call moe_layer.add_lora first")
    others = [key for key, p in model.named_parameters() if key not in factors and (p.requires_grad or ".lora_" in key)]
    if "selection_bias" not in drop:
        others += [
            f"the selection bias of {name}" for name, layer in moe_layers(model) if layer.config.bias_update_rate
        ]
    if others:
        raise ValueError(
            f"an adapter holds one plain LoRA and would lose {others[0]}, which trains too: save merged weights"
        )


def read_adapter(model: nn.Module, folder: str | os.PathLike[str]) -> StoredAdapter:
    """Raises unless the stored adapter fits `model`, which may be on the meta device."""
    stored = peft_format.read(Path(folder).expanduser(), model)
    shapes = {plain_key(key): list(tensor.shape) for key, tensor in global_state_dict(model).items()}
    for name, experts in packed_experts(model).items():
        shapes |= {f"{name}.{matrix}": list(plain_shape(experts, matrix)) for matrix in experts.matrix_names}
    wanted = {key: list(tensor.shape) for key, tensor in stored.tensors.items()}
    for key, (a, b, _) in stored.factors.items():
        owner = model.get_submodule(key.rpartition(".")[0])
        transposed = owner.config.transposed if isinstance(owner, Experts) else peft_format.is_embedding(owner)
        sizes = [b.shape[-2], a.shape[-1]]
        wanted[key] = [*a.shape[:-2], *(sizes[::-1] if transposed else sizes)]
    for key, shape in wanted.items():
        if shape != shapes.get(key):
            raise ValueError(f"the adapter is for a {key} of shape {shape}, and the model's is {shapes.get(key)}")
    return stored


def fill_adapters(model: nn.Module, stored: StoredAdapter) -> None:
    """Gives a model's adapters the stored values. Raises, and changes nothing, if it has no room for them."""
    updates, state = find_updates(model), global_state_dict(model)
    for key, factors in stored.factors.items():
        if key not in updates or updates[key].rank < factors.rank:
            held = f"rank {updates[key].rank}" if key in updates else "no adapter"
            raise ValueError(f"the adapter has rank {factors.rank} on {key}, where the model has {held}")
    for key, update in updates.items():
        local_part(state[update.starts_at_zero])[0].zero_()  # so further ranks add nothing, yet can learn
        if key in stored.factors:
            a, b, scale = stored.factors[key]
            _fill_corner(state[update.a], a)
            _fill_corner(state[update.b], b.double() * (scale / update.scale))
    for key, tensor in state.items():
        if plain_key(key) in stored.tensors:
            _fill_corner(tensor, stored.tensors[plain_key(key)])


def stored_settings(model: nn.Module, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The `settings_of` an adapter that a job starts from, whose checkpoints will hold nothing but factors."""
    stored = read_adapter(model, folder)
    if stored.tensors:
        raise ValueError(
            f"the adapter {folder} also replaces {min(stored.tensors)} of its base: merge it into the base, and start "
            "from that"
        )
    return settings_of(stored)


def settings_of(stored: StoredAdapter) -> dict[str, Any]:
    """The keywords of `add_lora` that make room for an adapter."""
    widest = max(stored.factors.values(), key=lambda factors: factors.rank)
    modules = [key.removesuffix(".weight") for key, factors in stored.factors.items() if factors.a.ndim == 2]
    has_experts = len(modules) < len(stored.factors)
    return {"rank": widest.rank, "alpha": widest.scale * widest.rank, "modules": modules, "experts": has_experts}


@torch.no_grad()
def _fill_corner(tensor: Tensor, values: Tensor) -> None:
    """Writes `values` at the start of each axis of a tensor that may be sharded."""
    local, region = local_part(tensor)
    mine = values[region]
    local[tuple(slice(size) for size in mine.shape)].copy_(mine)
