"""Gives routed experts packed, frozen matrices in place of plain ones."""

import math

import torch
from torch import Tensor, nn

from moe_layer.core.checks import require
from moe_layer.core.formats import CODES_AT_A_TIME, NIBBLE_VALUES, SCALE_DTYPES, format_named
from moe_layer.core.types import PLAIN
from moe_layer.nn.experts import Experts, routed_experts
from moe_layer.ops.packed import as_bytes


def packed_experts(model: nn.Module) -> dict[str, Experts]:
    return {name: experts for name, experts in routed_experts(model) if experts.weight_format != PLAIN}


def matrix_shape(experts: Experts, name: str) -> tuple[int, int]:
    """The outputs and inputs of one of its `matrix_names`."""
    H, I = experts.config.hidden_size, experts.config.intermediate_size
    return (H, I) if name == "down_proj" else (experts.config.up_width, H)


def plain_shape(experts: Experts, name: str) -> tuple[int, ...]:
    """The shape that one of its `matrix_names` has when it is not packed."""
    shape = matrix_shape(experts, name)
    return experts.config.num_experts, *(shape[::-1] if experts.config.transposed else shape)


def float_dtype(model: nn.Module) -> torch.dtype:
    """The dtype that the model computes in. Adapters, and tensors that must not be rounded, may be wider."""
    dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    return min(dtypes, key=lambda dtype: dtype.itemsize, default=torch.float32)


def refuse_training_everything(model: nn.Module, args: object) -> None:
    """A forward pre-hook. Whoever has frozen nothing means the experts to train too."""
    plain = (parameter for parameter in model.parameters() if parameter.is_floating_point())
    if model.training and torch.is_grad_enabled() and all(parameter.requires_grad for parameter in plain):
        raise ValueError(
            "quantised experts cannot train themselves: give them adapters, with lora= or add_lora, or load them with "
            "dequantize=True"
        )


def pack_experts(model: nn.Module, format: str) -> None:
    """Makes room for `format` in all routed experts of a model on the meta device. Call it before sharding."""
    form = format_named(format)
    for _, experts in routed_experts(model):
        config = experts.config
        require(experts.down_proj.is_meta, "model", "on the meta device", experts.down_proj.device)
        require(not config.fp8, "fp8", "False for experts that are quantised already", True)
        for size in ("hidden_size", "intermediate_size"):
            value = getattr(config, size)
            require(value % CODES_AT_A_TIME == 0, size, f"a multiple of {CODES_AT_A_TIME} in quantised experts", value)
        for name in experts.matrix_names:
            outputs, inputs = matrix_shape(experts, name)
            for part, width in form.row_bytes(inputs).items():
                room = torch.empty(config.num_experts, outputs, width, dtype=torch.uint8, device="meta")
                experts.register_parameter(name + part, nn.Parameter(room, requires_grad=False))
        experts.weight_format = format


@torch.no_grad()
def draw_packed_experts(model: nn.Module, seed: int) -> None:
    """Fills this rank's packed experts with finite random values of about `init_std`, the same in any layout."""
    for layer, experts in enumerate(packed_experts(model).values()):
        form, E = format_named(experts.weight_format), experts.config.num_experts
        table = torch.tensor(NIBBLE_VALUES.get(form.code, [0.5]))  # that is the size of the e4m3 codes below
        scale = 2.0 ** round(math.log2(experts.config.init_std / table.square().mean().sqrt()))
        inner, outer = (
            (scale, None) if form.outer is None else (1.0, scale if form.outer == "multiplies" else 1 / scale)
        )
        for number, name in enumerate(experts.matrix_names):
            codes, (held, *_) = experts.placement.local_part(getattr(experts, name))
            generator = torch.Generator(codes.device)
            for expert, target in enumerate(codes, held.start):
                target.random_(generator=generator.manual_seed(seed + 2 * (layer * E + expert) + number))
            if form.code == "e4m3":
                codes &= 0b1011_1111  # below 2, and so never NaN
            _fill_rows(experts, f"{name}_scales", torch.tensor([inner]).to(SCALE_DTYPES[form.scale]))
            if outer is not None:
                _fill_rows(experts, f"{name}_outer_scales", torch.tensor([outer], dtype=torch.float32))


def _fill_rows(experts: Experts, name: str, value: Tensor) -> None:
    local, _ = experts.placement.local_part(getattr(experts, name))
    local.copy_(as_bytes(value).repeat(local.shape[-1] // value.itemsize).to(local.device))
