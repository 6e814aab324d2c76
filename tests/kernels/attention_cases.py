"""Compiles the attention kernels for an H100 that is not here. Runs in a process where the interpreter is off."""

import sys

import torch

from moe_layer.kernels.attention import run
from moe_layer.kernels.attention.plan import Heads
from moe_layer.kernels.runtime.launch import dry_run
from moe_layer.kernels.runtime.offline import compile_for
from tests.kernels.compile_cases import GPUS, is_serialised


def launches_for(gpu, heads, S, softcap):
    def empty(count, width):
        return torch.empty(2, S, count, width, dtype=torch.bfloat16, device="meta").transpose(1, 2)

    query, key = empty(heads.queries, heads.width), empty(heads.keys, heads.width)
    out, value = empty(heads.queries, heads.value_width), empty(heads.keys, heads.value_width)
    lse, starts = torch.empty(heads.statistics_shape(2, S), device="meta"), torch.empty(2, S, device="meta").int()
    sinks = lse[0, :, 0].flatten() if softcap else None
    with dry_run(gpu) as launches:
        run.forward(query, key, value, starts, sinks, 0.1, softcap, out, lse)
        run.backward(out, query, key, value, out, lse, starts, 0.1, softcap, query, key, value, lse)
    return launches


def main(queries, keys, width, value_width, softcap=None):
    gpu, heads = GPUS["sm_90"], Heads(queries, keys, width, value_width)
    for launch, at_another_length in zip(*(launches_for(gpu, heads, S, softcap) for S in (1024, 1)), strict=True):
        kernel = compile_for(gpu, launch)
        assert compile_for(gpu, at_another_length) is kernel, f"{kernel.name} is compiled again for another length"
        assert kernel.metadata.shared <= gpu.shared_memory, f"{kernel.name} needs {kernel.metadata.shared} bytes"
        assert not is_serialised(kernel), f"{kernel.name} waits after every product"
        print(kernel.name)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
