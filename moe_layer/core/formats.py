"""The formats in which frozen experts stay packed.

All share one layout, whatever that of their files. A matrix [out, in] is three tensors of bytes with a row for each
output: its codes, the low nibble first; a scale for each group of inputs; and in NVFP4 one outer scale. Bytes, because
nothing casts them: neither `model.to(dtype)` nor mixed precision.
"""

import functools
import math
from typing import NamedTuple

import torch

PARTS = ("", "_scales", "_outer_scales")  # what follows a matrix's name in those of its tensors
CODES_AT_A_TIME = 8  # the kernel's step, which must divide rows and groups
SCRATCH_BYTES = 2**28  # for the dequantised matrices that a GEMM is reading
SCALE_DTYPES = {
    "e8m0": torch.float8_e8m0fnu,
    "e4m3": torch.float8_e4m3fn,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
}

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
NIBBLE_VALUES = {
    "e2m1": (*_E2M1, *(-value for value in _E2M1)),
    "int4": tuple(float(value) for value in range(-8, 8)),
    # NormalFloat4, from appendix E of the QLoRA paper (arXiv 2305.14314).
    "nf4": (
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
        *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
        *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ),
}


class Format(NamedTuple):
    """A weight is its code's value times its group's scale, in fp32."""

    code: str  # "e4m3", or one of NIBBLE_VALUES
    group: int  # inputs that share a scale. A row's last group may be partial
    scale: str  # one of SCALE_DTYPES
    outer: str | None = None  # the row's fp32 outer scale "multiplies" or "divides" its groups' scales

    @property
    def bits(self) -> int:
        return 8 if self.code == "e4m3" else 4

    def groups(self, inputs: int) -> int:
        return -(-inputs // self.group)

    def row_bytes(self, inputs: int) -> dict[str, int]:
        """The width of each of the `PARTS` that this format has."""
        widths = [inputs * self.bits // 8, self.groups(inputs) * SCALE_DTYPES[self.scale].itemsize]
        return dict(zip(PARTS, widths if self.outer is None else [*widths, 4], strict=False))


FORMATS = {
    "mxfp4": Format("e2m1", 32, "e8m0"),
    "fp8": Format("e4m3", 128, "float32"),  # a block's scale is repeated for each of its rows
    "int4": Format("int4", 32, "bfloat16"),
    "nvfp4": Format("e2m1", 16, "e4m3", "multiplies"),  # as ModelOpt writes it
    "nvfp4_global": Format("e2m1", 16, "e4m3", "divides"),  # as compressed-tensors does
    "nf4": Format("nf4", 64, "bfloat16"),  # a scale is one of the weights, so their dtype holds it exactly
}


@functools.cache
def format_named(name: str) -> Format:
    """One of `FORMATS`, or a variant with another group and scale, as in "int4/128/float16"."""
    base, *variant = name.split("/")
    if base in FORMATS and not variant:
        return FORMATS[base]
    if base in FORMATS and len(variant) == 2 and variant[0].isdecimal() and variant[1] in SCALE_DTYPES:
        if (group := int(variant[0])) > 0 and group % CODES_AT_A_TIME == 0:
            return FORMATS[base]._replace(group=group, scale=variant[1])
        raise ValueError(f"{base} needs groups of a multiple of {CODES_AT_A_TIME} weights, got {group}")
    raise ValueError(f"the format of packed experts must be one of {', '.join(FORMATS)}, got {name!r}")


def variant_name(base: str, group: int, scale: str) -> str:
    usual = FORMATS[base]
    return base if (group, scale) == (usual.group, usual.scale) else f"{base}/{group}/{scale}"


def bytes_per_weight(name: str, inputs: int) -> float:
    """What a weight takes in this format, with its share of the scales, in a matrix with so many inputs."""
    return sum(format_named(name).row_bytes(inputs).values()) / inputs


def experts_at_a_time(experts: int, outputs: int, inputs: int, itemsize: int = 2) -> int:
    """How many experts to widen together. The parts are equal, since a small last one would leave the GPU idle."""
    most = max(SCRATCH_BYTES // (outputs * inputs * itemsize), 1)
    return math.ceil(experts / math.ceil(experts / most))


def scratch_bytes(experts: int, outputs: int, inputs: int, itemsize: int = 2) -> int:
    """What a GEMM on a rank's packed matrices borrows while it runs, in any format."""
    return experts_at_a_time(experts, outputs, inputs, itemsize) * outputs * inputs * itemsize
