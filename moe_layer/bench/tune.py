"""`moe-layer tune`: searches for this GPU's best tiles for a model's shapes, and saves them for later runs."""

import argparse
import functools
from typing import Any

import torch

from moe_layer.bench.tile_search import Problem, Trial, compile_all, gemms_of, time_tiles
from moe_layer.bench.workloads import PRESETS, BlockWorkload, find_workload
from moe_layer.core.backends import resolve_backend
from moe_layer.core.checks import require, require_int, require_one_of
from moe_layer.core.types import Activation
from moe_layer.kernels.gemm import runner, tuning_space, tuning_store
from moe_layer.kernels.gemm.plan import Gemm, Tile
from moe_layer.kernels.gemm.tiles import default_tile
from moe_layer.kernels.runtime.launch import Gpu, gpu_of

PASSES = {"forward": ("up", "down"), "dx": ("dh", "dx"), "dw": ("dw_down", "dw_up")}
_NOISE = 0.02  # a tile must beat the default by this much to replace it


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("workloads", nargs="+", metavar="WORKLOAD", help=f"sizes as TxHxIxExK, or one of {', '.join(PRESETS)}")
    add("--tokens", type=int, help="tokens per micro-batch, instead of the workload's")
    add("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    add("--backend", choices=("auto", "triton", "hopper"), default="auto")
    add("--passes", nargs="+", choices=PASSES, default=list(PASSES))
    add("--candidates", type=int, default=10, help="tiles to compile and time for each GEMM (default 10)")
    add(
        "--range",
        action="append",
        default=[],
        metavar="[PASS.]FIELD=VALUES",
        help=f"values to try, as in stages=3,4 or dw.block_n=128,256; fields: {', '.join(Tile._fields)}",
    )


def run(args: argparse.Namespace) -> None:
    require_int("--candidates", args.candidates, 1)
    ranges = {name: chosen for name, chosen in parse_ranges(args.range).items() if name in args.passes}
    workloads = [find_workload(text, getattr(torch, args.dtype), args.tokens) for text in args.workloads]
    if not torch.cuda.is_available():
        raise ValueError("tuning times kernels on a GPU, and torch sees none")
    device = torch.device("cuda", torch.cuda.current_device())
    for workload in workloads:
        backend = resolve_backend(args.backend, device, workload.dtype)
        print(f"{workload.name} ({workload.shape}), {backend} kernels", flush=True)
        winners = tune(_problem(workload), backend, device, ranges, args.candidates)
        print(f"saved to {tuning_store.save(gpu_of(device), winners)}", flush=True)


def parse_ranges(settings: list[str]) -> dict[str, tuning_space.Ranges]:
    ranges = dict.fromkeys(PASSES, tuning_space.Ranges())
    for setting in settings:
        key, _, values = setting.partition("=")
        only, _, field = key.rpartition(".")
        require(only in ("", *PASSES), "the pass in --range", f"one of {', '.join(PASSES)}", only)
        require_one_of("the field in --range", field, Tile._fields)
        parsed = tuple(_parse_value(field, value) for value in values.split(","))
        for name in [only] if only else PASSES:
            ranges[name] = ranges[name]._replace(**{field: parsed})
    return ranges


def _parse_value(field: str, text: str) -> Any:
    if field == "schedule":
        require_one_of(field, text, tuning_space.Ranges().schedule)
        return text
    if field == "tma":
        require_one_of(field, text, ("true", "false"))
        return text == "true"
    require(text.isdecimal() and int(text) > 0, field, "positive integers with commas between", text)
    return int(text)


def tune(
    problem: Problem, backend: str, device: torch.device, ranges: dict[str, tuning_space.Ranges], count: int
) -> tuning_store.Winners:
    gpu = gpu_of(device)
    gemms = gemms_of(problem, device, functools.partial(runner.run, backend=backend))
    trials = []
    for name, chosen in ranges.items():
        for gemm in (gemms[gemm_name] for gemm_name in PASSES[name]):
            family = runner.family_for(gemm, backend)
            trials += [Trial(problem, gemm.name, family, tile) for tile in _tiles(gemm, family, gpu, chosen, count)]
    failures = compile_all(trials, gpu)

    winners = {}
    for gemm_name, family in dict.fromkeys((trial.gemm_name, trial.backend) for trial in trials):
        gemm, mine = gemms[gemm_name], [trial for trial in trials if trial.gemm_name == gemm_name]
        times = time_tiles(gemm, family, [trial.tile for trial in mine if trial not in failures], gpu)
        for trial in mine:
            if trial.tile not in times:
                print(f"  {gemm_name}: left out {trial.tile}: {failures.get(trial, 'its results differ')}")
        default, best = mine[0].tile, min(times, key=times.__getitem__)
        best = best if times[best] < (1 - _NOISE) * times[default] else default
        print(f"  {gemm_name:8}{times[default]:8.3f} ms by default, {times[best]:8.3f} ms with {best}", flush=True)
        winners[family, gemm.shape] = best
    return winners


def _tiles(gemm: Gemm, family: str, gpu: Gpu, ranges: tuning_space.Ranges, count: int) -> list[Tile]:
    """The default, then the candidates."""
    found = tuning_space.candidates(family, gemm.shape, gemm.groups.offsets.diff().tolist(), gpu, ranges, count)
    if not found:
        raise ValueError(f"--range leaves no tile that the {family} kernels can use for {gemm.name} on {gpu.name}")
    return list(dict.fromkeys([default_tile(family, gemm.shape, gpu), *found]))


def _problem(workload: BlockWorkload) -> Problem:
    config = workload.config()
    activation = Activation(config.activation, config.activation_limit, config.interleaved)
    return Problem(*workload.sizes, workload.dtype, activation, config.pre_mul, config.transposed, config.expert_bias)
