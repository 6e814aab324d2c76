"""`moe-layer bench fp8`: the block in FP8 and in bf16, over the micro-batches of one optimizer step."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from moe_layer.bench import timing
from moe_layer.bench.inputs import Inputs, expected, make_inputs
from moe_layer.bench.steps import layer_on, relative_errors, step_of
from moe_layer.bench.workloads import BlockWorkload, find_workload
from moe_layer.core.checks import require_int
from moe_layer.core.types import Routing
from moe_layer.nn.fp8_reuse import reuse_fp8_weights
from moe_layer.nn.layer import MoELayer

TOLERANCES = {"bf16": 0.02, "fp8": 0.1}  # against fp32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workloads", nargs="+", default=["qwen3-16k", "llama4-8k"], help="presets, or sizes as TxHxIxExK")
    add("--micro-batches", type=int, default=4, help="that share one quantising of the weights (default: %(default)s)")
    add("--rounds", type=int, default=timing.ROUNDS)
    add("--steps", type=int, default=4, help="optimizer steps a round")
    add("--kernels", action="store_true", help="also list each contender's kernels")
    add("--json", type=Path, metavar="FILE")


def run(args: argparse.Namespace) -> int:
    for name in ("micro_batches", "rounds", "steps"):
        require_int(f"--{name.replace('_', '-')}", getattr(args, name), 1)
    workloads = [find_workload(text, torch.bfloat16) for text in args.workloads]
    for workload in workloads:
        workload.config(fp8=True)  # refuses what does not fit
    device = timing.default_device()
    facts = timing.environment(device)
    print(timing.describe(facts), flush=True)
    results: list[dict[str, Any]] = []
    for workload in workloads:
        results += _measure(workload, device, args)
        if args.json:
            args.json.write_text(json.dumps({"format": 1, "environment": facts, "results": results}, indent=2) + "\n")
    return int(not all(map(_is_right, results)))


def _measure(workload: BlockWorkload, device: torch.device, args: argparse.Namespace) -> list[dict[str, Any]]:
    inputs = make_inputs(workload, "even", device)
    routing, want = Routing(inputs.expert_ids, inputs.weights), expected(workload, "block", "even", device, False)
    layers = {name: layer_on(inputs, workload.config(fp8=name == "fp8")) for name in TOLERANCES}
    results = ["output", "d x", "d weights", *(f"d {name}" for name in inputs.experts)]
    errors = {
        name: relative_errors(step_of(inputs, layer.experts, routing)(), [want[key] for key in results]).tolist()
        for name, layer in layers.items()
    }
    steps = {name: _optimizer_step(inputs, layer, routing, args.micro_batches) for name, layer in layers.items()}
    times = timing.interleaved(steps, device, rounds=args.rounds, steps=args.steps)

    print(f"\n{workload.name}: {workload.shape}; one of {args.micro_batches} micro-batches, and errors against fp32")
    print(f"{'':6}{'ms':>8}{'spread':>8}{'speed-up':>10}{'peak MiB':>10}", *(f"{key:>19}" for key in results))
    rows = []
    for name, time in times.items():
        ms, peak = time.ms / args.micro_batches, timing.peak_memory(steps[name], device)
        row = {"workload": workload.name, "contender": name, "ms": ms, "spread": time.spread, "peak_mib": peak}
        rows.append(row | {"errors": dict(zip(results, errors[name], strict=True))})
        figures = (
            f"{ms:8.2f}{time.spread:8.0%}{times['bf16'].ms / time.ms:10.2f}{'-' if peak is None else round(peak):>10}"
        )
        print(
            f"{name:6}{figures}", *(f"{error:19.4f}" for error in errors[name]), "" if _is_right(rows[-1]) else "WRONG"
        )
    for name in steps if args.kernels else ():
        print(name)
        for kernel in timing.kernel_times(steps[name], device):
            print(f"{kernel.ms / args.micro_batches:10.3f} ms  {kernel.name[:90]}", flush=True)
    return rows


def _optimizer_step(inputs: Inputs, layer: MoELayer, routing: Routing, micro_batches: int) -> timing.Step:
    micro_batch = step_of(inputs, layer.experts, routing)

    def step() -> None:
        with reuse_fp8_weights(layer):
            for _ in range(micro_batches):
                micro_batch()

    return step


def _is_right(row: dict[str, Any]) -> bool:
    return all(error <= TOLERANCES[row["contender"]] for error in row["errors"].values())
