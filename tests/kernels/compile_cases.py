"""Compiles the kernels for GPUs that are not here. Runs in a process of its own, where the interpreter is off."""

import functools
import re
import subprocess
import sys
import tempfile

import torch
from triton import knobs

from moe_layer.bench.tile_search import Problem, gemms_of
from moe_layer.core.types import Activation, ChoiceRule
from moe_layer.kernels import adamw, muon, norm, quantise, remainders, router, rows
from moe_layer.kernels.gemm import runner
from moe_layer.kernels.gemm.tiles import default_tile
from moe_layer.kernels.gemm.tuning_space import is_legal
from moe_layer.kernels.runtime.launch import Gpu, dry_run
from moe_layer.kernels.runtime.offline import compile_for

GPUS = {
    "sm_80": Gpu("A100", "cuda", 80, 108, 163 * 1024),
    "sm_86": Gpu("RTX 3090", "cuda", 86, 82, 99 * 1024),
    "sm_90": Gpu("H100", "cuda", 90, 132, 227 * 1024),
    "gfx942": Gpu("MI300X", "hip", "gfx942", 304, 64 * 1024, 8),
}
PROBLEMS = {
    "qwen3": Problem(16384, 2048, 768, 128, 8),
    "llama4": Problem(8192, 5120, 8192, 16, 1, pre_mul=True, transposed=True),
    "gpt-oss": Problem(
        4096, 2880, 2880, 32, 4, torch.float16, Activation("clamped_swiglu", 7.0, True), False, True, True
    ),
    "ragged": Problem(70, 328, 200, 4, 2, activation=Activation("relu2"), pre_mul=True, bias=True),
    "adapter": Problem(16384, 2048, 768, 128, 8, rank=16),
    "accumulating": Problem(4096, 2048, 768, 16, 8, accumulates=True, recomputes=True),
    "accumulating-gpt-oss": Problem(
        4096, 2880, 2880, 4, 4, activation=Activation("clamped_swiglu", 7.0, True), transposed=True, accumulates=True
    ),
    "fp8": Problem(16384, 2048, 768, 128, 8, fp8=True),
    "fp8-recomputed": Problem(4096, 2048, 768, 16, 8, fp8=True, recomputes=True),
    "fp8-llama4": Problem(8192, 5120, 8192, 16, 1, pre_mul=True, transposed=True, fp8=True),
    "fp8-gpt-oss": Problem(
        4096, 2880, 2880, 4, 4, torch.bfloat16, Activation("clamped_swiglu", 7.0, True), False, True, True, fp8=True
    ),
    "fp8-gemma4": Problem(4096, 2816, 704, 16, 8, activation=Activation("geglu_tanh"), fp8=True),
    "fp8-nemotron": Problem(4096, 2688, 1856, 16, 6, activation=Activation("relu2"), fp8=True),
    "float32": Problem(4096, 1024, 512, 8, 2, torch.float32, Activation("geglu")),
}


def run_default(gpu, backend, changes, gemm):
    """On the default tile, with `changes` where they are legal."""
    if backend == "hopper":
        from moe_layer.kernels.gemm.hopper.rules import supports

        assert supports(gemm), f"{gemm.name} would fall back"
    default = default_tile(backend, gemm.shape, gpu)
    changed = default._replace(**changes)
    runner.run_with_tile(gemm, backend, changed if is_legal(backend, changed, gemm.shape, gpu) else default, gpu)


def block_launches(gpu, backend, problem, changes):
    with dry_run(gpu) as launches:
        gemms_of(problem, torch.device("meta"), functools.partial(run_default, gpu, backend, changes))
    return launches


def other_launches(gpu):
    x, weights = torch.empty(64, 256, device="meta").bfloat16(), torch.empty(64, 2, device="meta")
    index, logits = weights.int(), torch.empty(64, 24, device="meta")
    with dry_run(gpu) as launches:
        rows.gather_rows(x, index.flatten(), 2, weights)
        rows.pair_dots(x, x, index)
        rows.combine_sparse(x, index, weights)
        rows.sum_slots(x, index[:16], 2, x[:16])
        rows.group_sums(x, index.flatten(), index.flatten(), 2, weights)
        for width in (128, 2816, 8192):
            wide, parts = x.new_empty(64, width), weights.new_empty(4, width)
            norm.forward(wide, wide[0], 1e-6, wide)
            for gate in (None, wide):
                norm.backward(wide, wide, gate, wide[0], 1e-6, width, [wide, wide, parts])
        rule = ChoiceRule(2, True, True, True, 2.5, 2, 1, True)
        ids, chosen, _, sums = router.route(logits, logits[0], x[:, 0].bool(), 1, rule)
        router.route_backward(logits, None, ids, chosen, chosen, sums, False, True, 1.0)
        for moments in ((weights, weights), (weights.short(),)):
            starts = weights.long()[:2] if len(moments) == 1 else None
            for held, remainder in ((weights, None), (weights.bfloat16(), weights.short()), (weights.half(), weights)):
                adamw.update_(held, held, moments, remainder, weights, starts, weights, (0.9, 0.95), 1e-8)
        for convert in (remainders.split_, remainders.join_):
            convert(weights, weights.bfloat16(), weights.short())
        for held, remainder in ((weights, None), (weights.bfloat16(), weights.short())):
            direction = muon.nesterov_(held, held, weights, 0.95, torch.bfloat16)
            muon.descend_(held, remainder, direction, weights.sum(), 1.0, 0.1)
    return launches


def fp8_launches(gpu):
    """The passes that only a master weight or a dispatch needs, on whole blocks and on short ones."""
    with dry_run(gpu) as launches:
        for width, top_k in ((2048, 8), (2880, 6)):
            x, row_of_pair = (
                torch.empty(64, width, device="meta").bfloat16(),
                torch.empty(64, top_k, device="meta").int(),
            )
            quantise.dequantise_rows(quantise.quantise_rows(x, None, row_of_pair), x.dtype, row_of_pair)
            quantise.quantise_rows(x, row_of_pair[0, :1])
            masters = torch.empty(2, width, 2 * width, device="meta")
            quantise.launch_on_matrices(masters, x.dtype, False)
            quantise.launch_on_matrices(masters.mT, x.dtype, True)
    return launches


def sass(kernel):
    """The kernel's machine code. Triton's own listing ends after 4,096 instructions."""
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)


def is_serialised(kernel):
    """Where ptxas cannot follow the accumulators, it waits after every instruction (gsb0), and the kernel is slow."""
    instructions = [line for line in sass(kernel).splitlines() if "GMMA" in line]
    return bool(instructions) and all("gsb0" in line for line in instructions)


def spills_while_multiplying(kernel):
    """Whether a register goes to memory or comes back between the two products of an FP8 step."""
    instructions = re.findall(r"QGMMA|STL|LDL", sass(kernel))
    products = [index for index, name in enumerate(instructions) if name == "QGMMA"]
    return any(last - first > 7 for first, last in zip(products[::8], products[7::8], strict=False))


def main(gpu_name, backend, problem=None, schedule=None):
    gpu = GPUS[gpu_name]
    changes = {"pingpong": {"block_m": 128, "block_n": 128, "stages": 4}, "cooperative": {"block_m": 128}}.get(
        schedule, {}
    )
    changes |= {"schedule": schedule} if schedule else {}
    others = fp8_launches if backend == "hopper" else other_launches
    for launch in block_launches(gpu, backend, PROBLEMS[problem], changes) if problem else others(gpu):
        kernel = compile_for(gpu, launch)
        assert kernel.metadata.shared <= gpu.shared_memory, f"{kernel.name} needs {kernel.metadata.shared} bytes"
        print(kernel.name)
        if backend == "hopper" and is_serialised(kernel):
            print(f"serialised:{kernel.name}")
        if problem and PROBLEMS[problem].fp8 and spills_while_multiplying(kernel):
            print(f"spills:{kernel.name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
