"""An `ExpertsCall` as `torch.library` wants it: a list of tensors, then scalars. Nothing else flattens one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from moe_layer.core.types import (
    PLAIN,
    ExpertOptions,
    ExpertsCall,
    ExpertWeights,
    Fp8,
    GradDestination,
    Projection,
    Weight,
)


class _Structure(NamedTuple):
    """What the tensors do not say of themselves."""

    names: str  # of the tensors, with commas between
    weight_format: str
    intermediate_size: int
    grad_scale: float


_SCHEMA_TYPES = {str: "str", float: "float", bool: "bool", int: "SymInt"}
SCALARS = ", ".join(
    f"{_SCHEMA_TYPES[kind]} {name}"
    for record in (_Structure, ExpertOptions)
    for name, kind in record.__annotations__.items()
)
Scalars = Sequence[Any]


def flatten(call: ExpertsCall) -> tuple[list[Tensor], Scalars]:
    """All tensors but the two weights and their gradients' destinations come out contiguous."""
    small = {"x": call.x, "expert_ids": call.expert_ids, "routing_weights": call.routing_weights}
    named: dict[str, Tensor] = {}
    grad_scale = 1.0
    for name, projection in (("up", call.experts.up), ("down", call.experts.down)):
        named[name] = projection.weight.data
        if projection.grad is not None:
            named[f"{name}_grad"], grad_scale = projection.grad.total, projection.grad.scale
        small.update(_small_tensors(name, projection))
    named.update({name: tensor.contiguous() for name, tensor in small.items()})
    down = call.experts.down.weight
    structure = _Structure(",".join(list(named)), down.format, down.shape[2], grad_scale)
    return list(named.values()), (*structure, *call.options)


def _small_tensors(name: str, projection: Projection) -> dict[str, Tensor]:
    weight, bias, lora_a, lora_b, fp8, fp8_transposed, _ = projection
    parts = {"scales": weight.scales, "outer_scales": weight.outer_scales, "bias": bias, "a": lora_a, "b": lora_b}
    if fp8 is not None and fp8_transposed is not None:
        parts.update({"fp8": fp8.values, "fp8_scales": fp8.scales})
        parts.update({"fp8_transposed": fp8_transposed.values, "fp8_transposed_scales": fp8_transposed.scales})
    return {f"{name}_{part}": tensor for part, tensor in parts.items() if tensor is not None}


def unflatten(tensors: Sequence[Tensor], scalars: Scalars) -> ExpertsCall:
    structure, options = _split(scalars)
    named = dict(zip(structure.names.split(","), tensors, strict=True))
    get, H, I = named.get, named["x"].shape[1], structure.intermediate_size

    def fp8(name: str) -> Fp8 | None:
        return Fp8(named[name], named[f"{name}_scales"]) if name in named else None

    def projection(name: str, outputs: int, inputs: int) -> Projection:
        data, total = named[name], get(f"{name}_grad")
        shape = None if structure.weight_format == PLAIN else (data.shape[0], outputs, inputs)
        return Projection(
            Weight(data, get(f"{name}_scales"), get(f"{name}_outer_scales"), structure.weight_format, shape),
            get(f"{name}_bias"),
            get(f"{name}_a"),
            get(f"{name}_b"),
            fp8(f"{name}_fp8"),
            fp8(f"{name}_fp8_transposed"),
            None if total is None else GradDestination(total, structure.grad_scale),
        )

    experts = ExpertWeights(projection("up", options.activation.up_width(I), H), projection("down", H, I))
    return ExpertsCall(named["x"], named["expert_ids"], named["routing_weights"], experts, options)


def names_of(scalars: Scalars) -> list[str]:
    return _split(scalars)[0].names.split(",")


def options_of(scalars: Scalars) -> ExpertOptions:
    return _split(scalars)[1]


def without(tensors: Sequence[Tensor], scalars: Scalars, unwanted: set[str]) -> tuple[list[Tensor], Scalars]:
    structure, options = _split(scalars)
    kept = {name: tensor for name, tensor in zip(names_of(scalars), tensors, strict=True) if name not in unwanted}
    return list(kept.values()), (*structure._replace(names=",".join(kept)), *options)


def _split(scalars: Scalars) -> tuple[_Structure, ExpertOptions]:
    count = len(_Structure._fields)
    return _Structure(*scalars[:count]), ExpertOptions(*scalars[count:])
