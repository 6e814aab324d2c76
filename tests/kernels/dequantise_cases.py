"""Compiles the dequantising kernel for GPUs that are not here, and prints its stores. Runs in a process of its own."""

import re
import sys

import torch

from moe_layer.core.formats import FORMATS
from moe_layer.core.types import Weight
from moe_layer.kernels.dequantise import dequantise
from moe_layer.kernels.gemm.schedule import Groups
from moe_layer.kernels.runtime.launch import dry_run
from moe_layer.kernels.runtime.offline import compile_for
from tests.kernels.compile_cases import GPUS, sass


def compiled(gpu, name, outputs, inputs):
    widths = FORMATS[name].row_bytes(inputs).values()
    parts = [torch.empty(4, outputs, width, dtype=torch.uint8, device="meta") for width in widths]
    out = torch.empty(4, outputs, inputs, dtype=torch.bfloat16, device="meta")
    weight = Weight(*parts)._replace(format=name, unpacked_shape=out.shape)
    with dry_run(gpu) as launches:
        dequantise(weight, slice(0, 4), Groups.filling(torch.empty(5, dtype=torch.int32, device="meta"), 64), out)
    return compile_for(gpu, *launches)


def main(gpu_name, *names):
    for name in names:
        kernel = compiled(GPUS[gpu_name], name, 5760, 2880)
        print(name, *re.findall(r"STG[.\w]*", sass(kernel) if gpu_name.startswith("sm") else ""))


if __name__ == "__main__":
    main(*sys.argv[1:])
