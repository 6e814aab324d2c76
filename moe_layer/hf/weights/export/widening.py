"""A model with quantised experts, seen as the plain model whose weights are the values that they compute with."""

import torch
from torch import Tensor, nn

from moe_layer.core.boxes import Box, Fetch
from moe_layer.core.formats import format_named
from moe_layer.nn.packed import float_dtype, matrix_shape, packed_experts, plain_shape
from moe_layer.ops.packed import dequantise


def widened(model: nn.Module, tensors: dict[str, Tensor], fetch: Fetch) -> tuple[dict[str, Tensor], Fetch]:
    """Takes and returns meta tensors by key, with their `Fetch`. Only the rows that are asked for are ever widened."""
    packed = {f"{name}.{key}": (e, key) for name, e in packed_experts(model).items() for key in e.matrix_names}
    if not packed:
        return tensors, fetch
    dtype, plain = float_dtype(model), dict(tensors)
    for key, (experts, matrix) in packed.items():
        plain[key] = torch.empty(plain_shape(experts, matrix), dtype=dtype, device="meta")
        del plain[f"{key}_scales"]
        plain.pop(f"{key}_outer_scales", None)

    def fetch_widened(key: str, box: Box) -> Tensor:
        if key not in packed:
            return fetch(key, box)
        experts, matrix = packed[key]
        form, transposed = format_named(experts.weight_format), experts.config.transposed
        stack, *axes = box.ranges
        rows, columns = axes[::-1] if transposed else axes
        widths = form.row_bytes(matrix_shape(experts, matrix)[1])
        parts = [fetch(key + part, Box((stack, rows, range(width)))) for part, width in widths.items()]
        if parts[0].numel() == 0:  # this rank only sends
            return parts[0].to(dtype)
        values = dequantise(form, *parts)[..., columns.start : columns.stop].to(dtype)
        return (values.mT if transposed else values).contiguous()

    return plain, fetch_widened
