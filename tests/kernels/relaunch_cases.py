"""Checks, with no GPU, that a relaunch and a tape give Triton's C launcher just what Triton would.

Runs where the interpreter is off. The driver's compiled parts are stand-ins.
"""

import functools
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia

from moe_layer.bench.tile_search import Problem, gemms_of
from moe_layer.kernels import rows, sort
from moe_layer.kernels.runtime import launch as launching
from moe_layer.kernels.runtime import tape
from moe_layer.kernels.runtime.launch import dry_run
from tests.kernels.compile_cases import GPUS, run_default

GPU, CPU, STREAM = GPUS["sm_90"], torch.device("cpu"), 7
received = []


def install_driver():
    c_launcher = functools.partial(lambda *arguments: received.append(plain(arguments)))
    utils = SimpleNamespace(
        launch=c_launcher,
        fill_tma_descriptor=lambda *fields: fields,
        fill_tma_descriptor_tiled=lambda *fields: fields,
        build_signature_metadata=repr,
        get_device_properties=lambda device: {"max_shared_mem": GPU.shared_memory},
        load_binary=lambda name, binary, *_: (1, hash(binary), 0, 0, 1024),
        unload_module=lambda module: None,
    )
    nvidia.compile_module_from_src, nvidia.library_dirs = lambda **_: utils, list  # Triton 3.6 builds a launcher
    nvidia.PyKernelArg = lambda **_: None
    driver = SimpleNamespace(
        utils=utils,
        launcher_cls=nvidia.CudaLauncher,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: STREAM,
    )
    triton.runtime.driver.set_active(driver)


def plain(value):
    """Tensors as addresses, and no hooks or metadata for them."""
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if type(value).__name__ in ("HookChain", "LazyDict"):
        return None
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def launches():
    """Calls that differ in what Triton specialises on, and in what it does not."""
    x, index = torch.empty(4097, dtype=torch.bfloat16), torch.empty(64, 2, dtype=torch.int32)
    with dry_run(GPU) as found:
        for source in (x[:4096], x[1:], x[:4096].half()):
            for count in (1, 16, 37):
                for weights in (None, index.float()):
                    rows.gather_rows(source.view(64, 64), index.flatten()[:count], 2, weights)
        for tokens in (1, 50, 64):
            sort.sort_pairs(index[:tokens], 4, 2 * tokens)
    for backend in ("triton", "hopper"):
        for tokens in (70, 71):
            with dry_run(GPU) as block:
                gemms_of(Problem(tokens, 64, 64, 2, 2), CPU, functools.partial(run_default, GPU, backend, {}))
            found += block[:5]
    return found


def tensors_in(value):
    if isinstance(value, tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    value = getattr(value, "base", value)
    return [value] if isinstance(value, torch.Tensor) else []


def whole_buffers(arguments):
    bases = (tensor if tensor._base is None else tensor._base for tensor in tensors_in(arguments))
    return list({id(base): base for base in bases}.values())


def moved(value, buffers, others):
    """`value`, with each address in a buffer taken to the same place in its other."""
    if isinstance(value, list):
        return [moved(item, buffers, others) for item in value]
    for buffer, other in zip(buffers, others, strict=True):
        if type(value) is int and 0 <= value - buffer.data_ptr() < buffer.nbytes:
            return value - buffer.data_ptr() + other.data_ptr()
    return value


def main():
    install_driver()
    calls, kernels, by_triton = launches(), set(), []
    run = triton.runtime.JITFunction.run
    for kernel, grid, arguments, options in calls * 2:
        ours = functools.partial(launching.launch, kernel, grid, CPU, *arguments, **options)
        kernels.add(kernel[grid](*arguments, **options))
        triton.runtime.JITFunction.run = lambda *args, **kwargs: by_triton.append(None) or run(*args, **kwargs)
        ours()
        triton.runtime.JITFunction.run = run
        buffers = whole_buffers(arguments)
        _, recording = tape.record(lambda: ours() or [], buffers)  # noqa: B023
        others = [buffer.clone() for buffer in buffers]
        recording.play(others)
        assert received[1:] == [received[0], received[0], moved(received[0], buffers, others)], kernel
        received.clear()
    assert len(kernels) <= len(by_triton) <= len(kernels) + 5 < len(calls), "token counts must not take the slow way"
    print(*{kernel.name for kernel in kernels})


if __name__ == "__main__":
    main()
