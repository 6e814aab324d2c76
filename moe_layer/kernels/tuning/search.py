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

from moe_layer.fp8.format import fp8_copies, quantise_matrices
from moe_layer.kernels import block, products
from moe_layer.kernels.block import Block
from moe_layer.kernels.gemm import Gemm, Tile
from moe_layer.kernels.launch import Card, dry_run
from moe_layer.kernels.offline import compile_for
from moe_layer.kernels.sort import sort_pairs
from moe_layer.kernels.spec import Activation, Adapter, ExpertWeights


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


class Trial(NamedTuple):
    problem: Problem
    product: str
    backend: str
    tile: Tile


def products_of(problem: Problem, device: torch.device, run: block.Run) -> dict[str, Gemm]:
    """Runs one step of the block on random data, and returns its products with their operands."""
    T, H, I, E, K = problem[:5]
    width = 2 * I if problem.activation.gated else I

    def random(*shape: int, std: float = 1.0) -> Tensor:
        return torch.empty(shape, dtype=problem.dtype, device=device).normal_(std=std)

    def matrices(outputs: int, inputs: int) -> Tensor:
        return random(E, inputs, outputs, std=0.02).mT if problem.transposed else random(E, outputs, inputs, std=0.02)

    def record(gemm: Gemm) -> None:
        recorded[gemm.name] = gemm
        run(gemm)

    recorded: dict[str, Gemm] = {}
    weights, ids = torch.empty(T, E, device=device).uniform_().topk(K)
    biases = (random(E, width), random(E, H)) if problem.bias else ()
    experts = ExpertWeights(matrices(width, H), matrices(H, I), *biases)
    if r := problem.rank:
        adapter = Adapter(random(E, r, H), random(E, width, r), random(E, r, I), random(E, H, r))
        experts = experts._replace(**adapter._asdict())
    if problem.fp8:
        experts = experts._replace(**fp8_copies(experts, quantise_matrices))
    call = Block(random(T, H), experts, weights, sort_pairs(ids, E, T * K), problem.activation, problem.pre_mul)
    wanted = {"x", "weights"} | (set(Adapter._fields) if problem.rank else {"up", "down"})
    _, hidden = block.forward(call, True, record)
    assert hidden is not None
    block.backward(call, hidden, random(T, H), ids, wanted, record)
    return recorded


def compile_all(trials: Iterable[Trial], card: Card) -> dict[Trial, str]:
    """Fills Triton's disk cache from every core. Returns why each trial that failed did."""
    trials = list(trials)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])
    with ProcessPoolExecutor(min(len(trials), os.cpu_count() or 1, 32), context) as pool:
        errors = pool.map(functools.partial(_compile, card=card), trials)
        return {trial: error for trial, error in zip(trials, errors, strict=True) if error}


def _compile(trial: Trial, card: Card) -> str | None:
    with dry_run(card) as launches:
        gemm = products_of(trial.problem, torch.device("meta"), lambda gemm: None)[trial.product]
        products.run_with_tile(gemm, trial.backend, trial.tile, card)
    try:
        needed = compile_for(card, launches[-1]).metadata.shared
    except Exception as error:  # Triton's failures have no common type
        return f"it does not compile: {type(error).__name__}"
    return f"it needs {needed} bytes of shared memory" if needed > card.shared_memory else None


def time_tiles(gemm: Gemm, backend: str, tiles: list[Tile], card: Card) -> dict[Tile, float]:
    """Milliseconds for each tile whose results agree with those that `gemm` holds."""
    results = [result for result in (gemm.out, gemm.hidden) if result is not None]
    expected = [result.clone() for result in results]
    runs = {}
    for tile in tiles:
        run = functools.partial(products.run_with_tile, gemm, backend, tile, card)
        for result in results:
            result.fill_(torch.nan)
        run()
        if all(torch.dist(got, want) <= 0.01 * want.norm() for got, want in zip(results, expected, strict=True)):
            runs[tile] = run
    for result, want in zip(results, expected, strict=True):
        result.copy_(want)  # later products read them
    rounds = [[_clock(run) for run in runs.values()] for _ in range(7)]
    return {tile: statistics.median(times) for tile, times in zip(runs, zip(*rounds, strict=True), strict=True)}


def _clock(run: Callable[[], None], calls: int = 10) -> float:
    """Back to back, because a card at its power limit runs slower than one that rests between calls."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    run()
    start.record()
    for _ in range(calls):
        run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls
