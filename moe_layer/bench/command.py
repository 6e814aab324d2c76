"""The options and the output that the block suite and the loss suite share."""

import argparse
import dataclasses
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from moe_layer.bench import timing
from moe_layer.bench.cases import Case
from moe_layer.bench.harness import Settings, measure
from moe_layer.bench.results import Results, load_json, save_csv, save_json, table
from moe_layer.bench.warmup import available_cores
from moe_layer.core.checks import require, require_int

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("measuring").add_argument
    add("--dtype", choices=_DTYPES, help="default: bf16 on a GPU, else fp32")
    add("--rounds", type=int, default=timing.ROUNDS, metavar="N", help="interleaved rounds (default: %(default)s)")
    add("--steps", type=int, default=timing.STEPS, metavar="N", help="steps a round (default: %(default)s)")
    add("--jobs", type=int, default=min(available_cores(), 16), metavar="N", help="processes that compile at once")
    add("--timeout", type=float, default=120, metavar="SECONDS", help="for any one call (default: %(default)s)")
    add("--first-call", action="store_true", help="time our first call with an empty cache, on the first workload")
    add = parser.add_argument_group("output").add_argument
    add("--kernels", action="store_true", help="print each contender's kernels (the JSON always holds them)")
    add("--json", type=Path, metavar="FILE")
    add("--csv", type=Path, metavar="FILE")
    add("--chart", type=Path, metavar="FILE", help=", ".join(_PICTURES))
    add("--load", type=Path, metavar="FILE", help="measure nothing: show, convert or draw a saved --json")


def chosen_dtype(args: argparse.Namespace, device: torch.device) -> torch.dtype:
    return _DTYPES[args.dtype or ("bf16" if device.type == "cuda" else "fp32")]


def run(args: argparse.Namespace, cases: Sequence[Case], settings: Settings, packages: Sequence[str]) -> int:
    """Returns 1 if one of our contenders failed or was wrong."""
    require_int("--rounds", args.rounds, 1)
    require_int("--steps", args.steps, 1)
    require_int("--jobs", args.jobs, 1)
    require(0 < args.timeout < 1e6, "--timeout", "a positive number of seconds", args.timeout)
    save_chart = _check_outputs(args)
    if args.load:
        results = load_json(args.load)
        batches = iter(results.by_workload())
        results.rows = []
    else:
        command = shlex.join(["moe-layer", *sys.argv[1:]])
        results = Results(command, timing.environment(cases[0].device, *packages))
        shared = {name: getattr(args, name) for name in ("rounds", "steps", "jobs", "timeout", "first_call")}
        batches = measure(cases, dataclasses.replace(settings, **shared))

    print(timing.describe(results.environment), flush=True)
    for rows in batches:
        results.rows += rows
        print(f"\n{table(rows, kernels=args.kernels)}", flush=True)
        if args.json:  # after every workload, so that an interrupted run keeps what it has
            save_json(results, args.json)
        if args.csv:
            save_csv(results, args.csv)
    if save_chart:
        save_chart(results, args.chart)
    return int(not args.load and any(row.ours and row.status in ("failed", "wrong") for row in results.rows))


def _check_outputs(args: argparse.Namespace) -> Callable[[Results, Path], None] | None:
    """Fails now, not after minutes of measuring. Returns what draws the chart, if one is wanted."""
    files = {f"--{name}": path for name in ("json", "csv", "chart") if (path := getattr(args, name))}
    taken = [args.load.resolve()] if args.load else []
    for option, path in files.items():
        require(path.parent.is_dir() and not path.is_dir(), option, "a file in a folder that exists", str(path))
        require(path.resolve() not in taken, option, "a file that no other option names", str(path))
        taken.append(path.resolve())
    if not args.chart:
        return None
    require(args.chart.suffix.lower() in _PICTURES, "--chart", f"a {' or '.join(_PICTURES)} file", str(args.chart))
    from moe_layer.bench.chart import save_chart  # imports matplotlib

    return save_chart
