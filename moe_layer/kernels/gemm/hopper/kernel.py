"""Setting a Hopper GEMM up: its descriptors on the host, its shared memory and warps on the device."""

import functools
from typing import Any

import torch
from torch import Tensor

from moe_layer.kernels.gemm import descriptors
from moe_layer.kernels.gemm.epilogue import Results
from moe_layer.kernels.gemm.hopper.consumer import consume
from moe_layer.kernels.gemm.hopper.gluon import Descriptor, gl, jit
from moe_layer.kernels.gemm.hopper.producer import load
from moe_layer.kernels.gemm.hopper.queue import new_queue
from moe_layer.kernels.gemm.hopper.ring import COPY_LAYOUT, PLAIN_LAYOUT, SIDE, Ring, new_barriers, new_blocks, retire
from moe_layer.kernels.gemm.hopper.rules import staging_blocks
from moe_layer.kernels.gemm.plan import Gemm, Plan, Tile, hidden_halves, kernel_name, kernel_work, plan_for, table_for
from moe_layer.kernels.rows import gather_rows
from moe_layer.kernels.runtime.launch import Gpu, launch


def run(gemm: Gemm, tile: Tile, gpu: Gpu) -> None:
    if gemm.extras.a_scales is not None:
        gemm = _in_pairs(gemm)
    if tile.tma and gemm.extras.gather is not None:
        rows = gather_rows(gemm.a, gemm.extras.gather, gemm.top_k)
        gemm = gemm._replace(a=rows, extras=gemm.extras._replace(gather=None))
    plan, table = plan_for(gemm, tile, gpu, subtile=64), table_for(gemm, tile)
    programs = min((table.shape[0] - 1) * plan.tiles_per_slot, gpu.sms - gemm.groups.spare_sms)
    arguments = (*_described(gemm, plan), gemm.extras, table, plan, staging_blocks(tile, gpu))
    launch(_kernel, (programs,), gemm.a.device, *arguments, num_warps=4, maxnreg=168)


def _in_pairs(gemm: Gemm) -> Gemm:
    """FP8 tensors as 16-bit ones of half the width, which is all that loading and storing need to know."""
    dtypes = (tensor.dtype for tensor in (gemm.out, gemm.hidden, gemm.extras.saved) if tensor is not None)
    dtype = next(dtypes, torch.float16)
    quantised = None if gemm.quantised is None else gemm.quantised.view(dtype)
    return gemm._replace(a=gemm.a.view(dtype), b=gemm.b.view(dtype), quantised=quantised)


def _described(gemm: Gemm, plan: Plan) -> tuple[Any, ...]:
    square, N = [64, 64], plan.block_n

    def rows(tensor: Tensor) -> Any:
        return _describe(tensor, descriptors.ragged, square) if gemm.extras.gather is None else tensor

    def weights(tensor: Tensor) -> Any:
        if plan.paired_columns and not plan.b_transposed:
            return _describe(tensor, descriptors.gate_and_up, [N, 64])
        return _describe(tensor, descriptors.per_expert, [N // 2 if plan.paired_columns else N, 64])

    if plan.kind == "weight_grad":
        b = _describe(gemm.b, descriptors.ragged, [64, N])
        out = gemm.out if plan.accumulate else _describe(gemm.out, descriptors.per_expert, square)
        return rows(gemm.a), b, None, None, out, None, None, None
    tail = (None, None) if gemm.tail is None else (rows(gemm.tail.a), weights(gemm.tail.b))
    results: tuple[Any, ...] = (gemm.out, *hidden_halves(gemm), gemm.quantised)
    if gemm.extras.scatter is None:
        results = tuple(_describe(result, descriptors.ragged, square) for result in results)
    return rows(gemm.a), weights(gemm.b), *tail, *results


def _describe(tensor: Tensor | None, view: Any, box: list[int]) -> Any:
    if tensor is None:
        return None
    shape, strides, box = view(tensor, box)
    return Descriptor(tensor, shape, strides, box, _layout(len(box)))


@functools.cache
def _layout(rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=rank)


@jit(repr=kernel_name, launch_metadata=kernel_work)
def _kernel(
    a,
    b,
    tail_a,
    tail_b,
    out,
    gate,
    up,
    quantised,
    extras,
    table,
    PLAN: gl.constexpr,
    STAGING: gl.constexpr,
):
    GATHERED: gl.constexpr = extras.gather is not None
    COPIES: gl.constexpr = GATHERED or PLAN.fp8  # whether the producer's threads copy, beside TMA
    A_BLOCKS: gl.constexpr = PLAN.stages * PLAN.block_m // SIDE
    if GATHERED:
        a_blocks = gl.allocate_shared_memory(b.dtype, [A_BLOCKS, SIDE, SIDE], COPY_LAYOUT)
    else:
        a_blocks = new_blocks(a, A_BLOCKS)
    if PLAN.paired_columns and PLAN.b_transposed:
        b_blocks = gl.allocate_shared_memory(b.dtype, [PLAN.stages, 1, SIDE, PLAN.block_n], b.layout)
    else:
        b_blocks = new_blocks(b, PLAN.stages)
    full = new_barriers(PLAN.stages, 1 + 128 * COPIES)  # TMA's byte count, and each thread that copies
    empty = new_barriers(PLAN.stages, 1 if PLAN.schedule == "pingpong" else 2)
    scales = gl.allocate_shared_memory(gl.float32, [PLAN.stages, PLAN.block_m], PLAIN_LAYOUT) if PLAN.fp8 else None
    ring = Ring(a_blocks, b_blocks, full, empty, scales)
    queue, turns = new_queue(), new_barriers(2, 1)

    if extras.scatter is not None:
        first_staging, second_staging = extras.scatter, extras.scatter
    elif PLAN.accumulate is not None:
        first_staging, second_staging = table, table  # threads add from their registers
    elif out is not None:
        first_staging, second_staging = new_blocks(out, STAGING), new_blocks(out, STAGING)
    elif gate is not None:
        first_staging, second_staging = new_blocks(gate, STAGING), new_blocks(gate, STAGING)
    elif quantised is not None:
        first_staging, second_staging = new_blocks(quantised, STAGING), new_blocks(quantised, STAGING)
    else:
        first_staging, second_staging = table, table  # nothing is stored
    results = Results(out, gate, up, quantised)
    gl.warp_specialize(
        [
            (consume, (results, extras, queue, ring, turns, first_staging, PLAN, 0)),
            (consume, (results, extras, queue, ring, turns, second_staging, PLAN, 1)),
            (load, (a, b, tail_a, tail_b, extras, table, queue, ring, PLAN)),
        ],
        [4, 4 if COPIES else 1],
        [224, 56] if COPIES else [232, 40],
    )
    retire(full)
    retire(empty)
    retire(turns)
    retire(queue.posted)
    retire(queue.taken)
