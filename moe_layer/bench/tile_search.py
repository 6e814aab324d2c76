"""Trying tiles: compile them side by side, check each against the default's results, and time them in turn."""

import functools
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from moe_layer.core.types import (
    Activation,
    Adapter,
    ExpertOptions,
    ExpertsCall,
    ExpertWeights,
    GradDestination,
    Projection,
    Weight,
)
from moe_layer.kernels.experts import ExpertsPass, Run
from moe_layer.kernels.gemm import runner
from moe_layer.kernels.gemm.plan import Gemm, Tile
from moe_layer.kernels.runtime.launch import Gpu, dry_run
from moe_layer.kernels.runtime.offline import compile_for
from moe_layer.kernels.sort import sort_pairs
from moe_layer.ops.fp8 import quantise_matrices


class Problem(NamedTuple):
    """A block to tune for."""

    tokens: int
    hidden: int
    intermediate: int
    experts: int
    top_k: int
    dtype: torch.dtype = torch.bfloat16
    activation: Activation = Activation()
    pre_mul: bool = False
    transposed: bool = False
    bias: bool = False
    rank: int = 0  # of an adapter, which then trains alone
    fp8: bool = False
    accumulates: bool = False  # the weights' gradients are added to fp32 ones
    recomputes: bool = False


class Trial(NamedTuple):
    problem: Problem
    gemm_name: str
    backend: str
    tile: Tile


def gemms_of(problem: Problem, device: torch.device, run: Run) -> dict[str, Gemm]:
    """Runs one step of the block on random data, and returns its GEMMs with their operands."""
    T, H, I, E, K = problem[:5]
    width = problem.activation.up_width(I)

    def random(*shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=problem.dtype, device=device).normal_(std=std)

    def matrices(outputs: int, inputs: int) -> Tensor:
        return random(E, inputs, outputs, std=0.02).mT if problem.transposed else random(E, outputs, inputs, std=0.02)

    def record(gemm: Gemm) -> None:
        recorded[gemm.name] = gemm
        run(gemm)

    recorded: dict[str, Gemm] = {}
    weights, ids = torch.empty(T, E, device=device).uniform_().topk(K)
    r, ids = problem.rank, ids.contiguous()

    def projection(outputs: int, inputs: int, interleaved: bool = False) -> Projection:
        weight, bias = matrices(outputs, inputs), random(E, outputs) if problem.bias else None
        a, b = (random(E, r, inputs), random(E, outputs, r)) if r else (None, None)
        fp8, fp8_transposed = quantise_matrices(weight, problem.dtype, interleaved) if problem.fp8 else (None, None)
        grad = GradDestination(torch.zeros_like(weight, dtype=torch.float32)) if problem.accumulates else None
        return Projection(Weight(weight), bias, a, b, fp8, fp8_transposed, grad)

    options = ExpertOptions(*problem.activation, problem.pre_mul, "", T * K, 0 if problem.recomputes else T * K)
    experts = ExpertWeights(projection(width, H, problem.activation.interleaved), projection(H, I))
    call = ExpertsCall(random(T, H), ids, weights, experts, options)
    step = ExpertsPass(call, sort_pairs(ids, E, T * K), record)
    _, hidden = step.forward()
    step.backward(hidden, random(T, H), {"x", "routing_weights", *(Adapter._fields if r else ("up", "down"))})
    return recorded


def compile_all(trials: Iterable[Trial], gpu: Gpu) -> dict[Trial, str]:
    """Fills Triton's disk cache from every core. Returns why each trial that failed did."""
    trials = list(trials)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(min(len(trials), os.cpu_count() or 1, 32), context) as pool:
        errors = pool.map(functools.partial(_compile, gpu=gpu), trials)
        return {trial: error for trial, error in zip(trials, errors, strict=True) if error}


def _compile(trial: Trial, gpu: Gpu) -> str | None:
    with dry_run(gpu) as launches:
        gemm = gemms_of(trial.problem, torch.device("meta"), lambda gemm: None)[trial.gemm_name]
        runner.run_with_tile(gemm, trial.backend, trial.tile, gpu)
    try:
        needed = compile_for(gpu, launches[-1]).metadata.shared
    except Exception as error:  # Triton's failures have no common type
        return f"it does not compile: {type(error).__name__}"
    return f"it needs {needed} bytes of shared memory" if needed > gpu.shared_memory else None


def time_tiles(gemm: Gemm, backend: str, tiles: list[Tile], gpu: Gpu) -> dict[Tile, float]:
    """Milliseconds for each tile whose results agree with those that `gemm` holds."""
    results = [result for result in (gemm.out, gemm.hidden) if result is not None]
    expected = [result.clone() for result in results]
    runs = {}
    for tile in tiles:
        run = functools.partial(runner.run_with_tile, gemm, backend, tile, gpu)
        for result in results:
            result.fill_(torch.nan)
        run()
        if all(torch.dist(got, want) <= 0.01 * want.norm() for got, want in zip(results, expected, strict=True)):
            runs[tile] = run
    for result, want in zip(results, expected, strict=True):
        result.copy_(want)  # later GEMMs read them
    rounds = [[_clock(run) for run in runs.values()] for _ in range(7)]
    return {tile: statistics.median(times) for tile, times in zip(runs, zip(*rounds, strict=True), strict=True)}


def _clock(run: Callable[[], None], calls: int = 10) -> float:
    """Back to back, because a GPU at its power limit runs slower than one that rests between calls."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls
