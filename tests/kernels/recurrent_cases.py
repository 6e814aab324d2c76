"""Compiles the recurrent kernels for a GPU that is not here. Runs in a process of its own, without the interpreter."""

import sys

import torch

from moe_layer.kernels.recurrent import convolution
from moe_layer.kernels.recurrent.recurrence import Recurrence
from moe_layer.kernels.runtime.launch import dry_run
from moe_layer.kernels.runtime.offline import compile_for
from tests.kernels.compile_cases import GPUS


def launches_of(gpu, kind):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(1, 4096, *shape, dtype=dtype, device="meta")

    positions = empty(dtype=torch.int32)
    with dry_run(gpu) as launches:
        if kind == "convolution":
            inputs = empty(8192), torch.empty(8192, 4, device="meta"), None, positions, True
            convolution.backward(convolution.forward(*inputs), *inputs)
        else:
            key_heads, heads, V = {"delta": (16, 32, 128), "kda": (32, 32, 128), "mamba": (8, 64, 64)}[kind]
            k, strength = empty(key_heads, 128), empty(heads, dtype=torch.float32)
            log_decay = empty(heads, 128, dtype=torch.float32) if kind == "kda" else strength
            recurrence = Recurrence(k, k, empty(heads, V), log_decay, strength, positions, kind != "mamba")
            recurrence.backward(recurrence.forward())
    return launches


if __name__ == "__main__":
    gpu = GPUS[sys.argv[1]]
    for launch in (each for kind in ("convolution", "delta", "kda", "mamba") for each in launches_of(gpu, kind)):
        kernel = compile_for(gpu, launch)
        assert kernel.metadata.shared <= gpu.shared_memory, f"{kernel.name} needs {kernel.metadata.shared} bytes"
        print(kernel.name)
