"""Packed weights in plain torch: their values, packing to NF4, and a grouped GEMM on them for every backend."""

import functools
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.core.formats import NIBBLE_VALUES, SCALE_DTYPES, Format, format_named
from moe_layer.core.types import Weight


def dequantise(form: Format, codes: Tensor, scales: Tensor, outer_scales: Tensor | None = None) -> Tensor:
    """Rows of bytes, with any leading axes, as fp32 values."""
    if form.code in NIBBLE_VALUES:
        pairs = _byte_values(form.code, codes.device).index_select(0, codes.flatten().int())
        values = pairs.view(torch.float32).view(*codes.shape[:-1], 2 * codes.shape[-1])
    else:
        values = codes.view(torch.float8_e4m3fn).float()
    scale = scales.contiguous().view(SCALE_DTYPES[form.scale]).float()
    if outer_scales is not None:
        outer = outer_scales.contiguous().view(torch.float32)
        scale = scale * outer if form.outer == "multiplies" else scale / outer
    return _in_groups(values, form).mul_(scale[..., None]).flatten(-2)[..., : values.shape[-1]]


def quantise_nf4(form: Format, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and scales of `rows`: each weight over its group's largest magnitude, to the nearest value."""
    groups = _in_groups(rows.float(), form)
    largest = groups.abs().amax(-1, keepdim=True)
    table = torch.tensor(NIBBLE_VALUES["nf4"], device=rows.device)
    normalised = groups * largest.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
    nibbles = torch.bucketize(normalised, (table[:-1] + table[1:]) / 2, out_int32=True).to(torch.uint8)
    nibbles = nibbles.flatten(-2)[..., : rows.shape[-1]]
    return nibbles[..., 0::2] | nibbles[..., 1::2] << 4, as_bytes(largest[..., 0].to(SCALE_DTYPES[form.scale]))


def as_bytes(rows: Tensor) -> Tensor:
    return rows.flatten().contiguous().view(torch.uint8).view(*rows.shape[:-1], rows.shape[-1] * rows.itemsize)


def _in_groups(rows: Tensor, form: Format) -> Tensor:
    missing = -rows.shape[-1] % form.group
    return (F.pad(rows, (0, missing)) if missing else rows).unflatten(-1, (-1, form.group))


@functools.cache
def _byte_values(code: str, device: torch.device) -> Tensor:
    """Each byte's two fp32 values as one int64, so that a single look-up finds both."""
    table, byte = torch.tensor(NIBBLE_VALUES[code], dtype=torch.float32, device="cpu"), torch.arange(256, device="cpu")
    return torch.stack([table[byte & 15], table[byte >> 4]], 1).view(torch.int64).flatten().to(device)


def packed_gemm(rows: Tensor, weight: Weight, offsets: Tensor, backend: str) -> Tensor:
    """`grouped_gemm` on a packed weight. Backward dequantises it again, and gives a gradient to `rows` alone."""
    parts = weight.data, weight.scales, weight.outer_scales
    return _packed_gemm(rows, *parts, offsets, weight.format, weight.shape[1], False, backend)


@torch.library.custom_op("moe_layer::packed_gemm", mutates_args=())
def _packed_gemm(
    rows: Tensor,
    codes: Tensor,
    scales: Tensor,
    outer_scales: Tensor | None,
    offsets: Tensor,
    format: str,
    columns: int,
    transposed: bool,
    backend: str,
) -> Tensor:
    out = rows.new_zeros(rows.shape[0], columns)
    parts = [part.contiguous() for part in (codes, scales, outer_scales) if part is not None]
    if backend == "torch":
        for expert, (start, end) in enumerate(pairwise(offsets.tolist())):
            if end > start:
                matrix = dequantise(format_named(format), *(part[expert] for part in parts)).to(rows.dtype)
                torch.mm(rows[start:end], matrix if transposed else matrix.T, out=out[start:end])
        return out

    from moe_layer.kernels.dequantise import grouped_gemm  # imports Triton

    shape = (codes.shape[0], codes.shape[1], columns if transposed else rows.shape[1])
    weight = Weight(parts[0], parts[1], parts[2] if len(parts) > 2 else None, format, shape)
    grouped_gemm(rows.contiguous(), weight, transposed, offsets.contiguous(), out, backend)
    return out


def _keep(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, *tensors, format, _, transposed, backend = inputs
    ctx.save_for_backward(*tensors)
    ctx.scalars = format, rows.shape[1], not transposed, backend


def _rows_grad(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _packed_gemm(grad, *ctx.saved_tensors, *ctx.scalars), *[None] * 8


@_packed_gemm.register_fake
def _(rows: Tensor, *arguments: Any) -> Tensor:
    *_, columns, _transposed, _backend = arguments
    return rows.new_empty(rows.shape[0], columns)


_packed_gemm.register_autograd(_rows_grad, setup_context=_keep)
