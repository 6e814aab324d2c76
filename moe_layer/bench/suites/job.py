"""`moe-layer bench job`: one rank of a training job, through `train.py`, Trainer, TRL or a user's loop."""

import argparse
import importlib
import json
import math
import statistics
import time
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from moe_layer.bench import timing
from moe_layer.bench.interfaces.base import Interface, Job
from moe_layer.bench.lone_rank import RandomDocuments, lone_world, random_model, route_evenly
from moe_layer.bench.mirror import NODE_LINK, Link, mirror_peers
from moe_layer.bench.trace import Profile, read_trace
from moe_layer.core.checks import require_int
from moe_layer.metrics.record import Record
from moe_layer.step.buckets import bucket_of
from moe_layer.step.layers import layers_of
from moe_layer.train.commands.plan import add_job_arguments, gpu_bytes, job_of
from moe_layer.train.errors import JobError, explaining_failures
from moe_layer.train.launch.allocator import grow_in_place
from moe_layer.train.launch.world import World
from moe_layer.train.planning import plan_job
from moe_layer.train.planning.memory import GIB, usable_bytes
from moe_layer.train.planning.resolve import Hardware, resolve
from moe_layer.train.run.request import Request
from moe_layer.train.settings.config import changed

_WARM_UP_STEPS = 3  # enough to compile, rehearse and capture, with one micro-batch a step
_INTERFACES = {  # imported only when chosen
    "train": "train.Train",
    "trainer": "trainers.UnderTrainer",
    "trl": "trainers.UnderTrl",
    "loop": "loop.OwnLoop",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, gpu_memory=None)
    parser.add_argument(
        "--through",
        choices=_INTERFACES,
        default="train",
        help="train.py, transformers' Trainer, TRL's SFTTrainer, or a loop on Step (%(default)s)",
    )
    parser.add_argument("--steps", type=int, default=3, help="that are timed, on each wire (%(default)s)")
    parser.add_argument(
        "--document-tokens", type=int, default=700, metavar="N", help="on average; 0: whole rows (%(default)s)"
    )
    parser.add_argument("--no-link", action="store_true", help="skip the run on the modelled link")
    parser.add_argument("--no-profile", action="store_true", help="skip the profiled step")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="also list the N slowest kernels")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.epilog = "example: moe-layer bench job model=qwen3-30b-a3b parallel.ep=8 train.global_batch_size=128"


def run(args: argparse.Namespace) -> int:
    for option, minimum in (("steps", 1), ("document_tokens", 0), ("kernels", 0)):
        require_int(f"--{option.replace('_', '-')}", getattr(args, option), minimum)
    request, ranks = job_of(args, resumes=False)
    config = request.config
    if config.engine.name != "fsdp" or config.parallel.rebalance_every:
        raise ValueError("bench job has no other ranks for engine=deepspeed or parallel.rebalance_every to talk to")
    if args.through in ("trainer", "trl") and config.optimizer.precision != "fp32":
        raise ValueError(f"--through {args.through} uses Trainer's own optimizer, so it needs optimizer.precision=fp32")
    if args.through == "train":
        grow_in_place()
    device = torch.device("cpu") if config.train.device == "cpu" else timing.default_device()
    results: dict[str, Any] = {"version": 1, "environment": timing.environment(device, "transformers"), "ranks": ranks}
    print(timing.describe(results["environment"]))
    print(f"Rank 0 of {ranks}, through {args.through}, with random weights and even routing")
    try:
        with explaining_failures(), lone_world(ranks, device) as world, TemporaryDirectory() as folder:
            results |= _measure(request, world, Path(folder), args)
    except JobError as error:
        raise ValueError(str(error)) from error
    if args.json:
        args.json.write_text(json.dumps(results, indent=2) + "\n")
    return 0


def _measure(request: Request, world: World, folder: Path, args: argparse.Namespace) -> dict[str, Any]:
    device, on_gpu = world.device, world.device.type == "cuda"
    size = _limit_memory(device, world.size, args) if on_gpu else None
    job = resolve(request, Hardware(world.size, size), for_weights=False, for_data=False)
    print(*job.notes, sep="\n", flush=True)
    config = changed(job.config, {"train.steps": 0, "train.eval_every": 0, "train.profile_step": None})
    train, (planned, source) = config.train, random_model(config)
    data = RandomDocuments(train, world.size, source.config.get_text_config().vocab_size, args.document_tokens)
    wires = _wires(world, args)
    module, name = _INTERFACES[args.through].split(".")
    kind = getattr(importlib.import_module(f"moe_layer.bench.interfaces.{module}"), name)
    interface: Interface = kind(
        Job(config, source, world, data, folder), len(wires) * (_WARM_UP_STEPS + args.steps) + 1
    )
    route_evenly(interface.model, bucket_of((train.micro_batch_size or 1) * train.seq_len), device)

    results: dict[str, Any] = {"through": args.through, "document_tokens": args.document_tokens, "wires": {}}
    with closing(interface):
        for wire, link in wires.items():
            mirror_peers(interface.model, device, link)
            warm_up = 1  # a new wire needs new graphs
            if not results["wires"]:
                interface.advance(1)
                results["first_step_seconds"], warm_up = (
                    time.time() - psutil.Process().create_time(),
                    _WARM_UP_STEPS - 1,
                )
            results["wires"][wire] = _speed(interface.advance(warm_up + args.steps)[warm_up:])
            interface.release_graphs()
        results["recompute"] = getattr(layers_of(interface.model), "recompute", None)
        if size is not None:
            results["memory_gib"] = {
                "reserved": torch.cuda.max_memory_reserved(device) / GIB,
                "allocated": torch.cuda.max_memory_allocated(device) / GIB,
                "planned": plan_job(config, planned, world.size, size).peak_bytes / GIB,
            }
        print(_report(results), flush=True)
        if on_gpu and not args.no_profile:  # last, since a profiled process launches more slowly
            interface.advance(2, folder / "trace.json")
            if profile := read_trace(folder / "trace.json"):
                results |= {"idle_share": profile.idle_share, "kernel_ms": profile.kinds}
                print(_report_profile(profile, args.kernels))
    return results | {"config": asdict(job.config)}


def _limit_memory(device: torch.device, ranks: int, args: argparse.Namespace) -> int:
    """Keeps the allocator out of the room that a real rank's CUDA context and NCCL take. Returns the GPU's size."""
    actual = torch.cuda.get_device_properties(device).total_memory
    size = actual if args.gpu_memory is None else min(gpu_bytes(args), actual)
    torch.cuda.set_per_process_memory_fraction(usable_bytes(size, ranks) / actual, device)
    return size


def _wires(world: World, args: argparse.Namespace) -> dict[str, Link | None]:
    if world.size == 1 or world.device.type != "cuda" or args.no_link:
        return {"no wire": None}
    from moe_layer.bench.link import ModelledLink  # imports Triton

    return {"modelled link": ModelledLink(world.device), "no wire": None}


def _speed(records: list[Record]) -> dict[str, float]:
    if any(record.get("skipped") or not math.isfinite(record["grad_norm"]) for record in records):
        raise JobError("the gradient was not finite, so a step was skipped and its time would mislead")
    keys = ("tokens_per_s_per_gpu", "mfu", "time/step_ms", "time/optimizer_ms", "comm/exposed_ms")
    return {key: statistics.median(record[key] for record in records) for key in keys if key in records[0]}


def _report(results: dict[str, Any]) -> str:
    lines = ["", f"{'':16}{'tokens/s per GPU':>18}{'MFU':>8}{'step ms':>10}{'optimizer':>11}{'exposed':>9}"]
    for name, speed in results["wires"].items():
        mfu = f"{speed['mfu']:8.1%}" if "mfu" in speed else f"{'-':>8}"
        optimizer = f"{speed['time/optimizer_ms']:11,.0f}" if "time/optimizer_ms" in speed else f"{'-':>11}"
        times = f"{speed['time/step_ms']:10,.0f}{optimizer}{speed['comm/exposed_ms']:9,.0f}"
        lines.append(f"{name:16}{speed['tokens_per_s_per_gpu']:18,.0f}{mfu}{times}")
    if "modelled link" in results["wires"]:
        lines.append(f"The link is a MODEL of {NODE_LINK / 1e9:.0f} GB/s, for the tokens and for FSDP2's collectives.")
    if memory := results.get("memory_gib"):
        lines.append("Peak GiB: " + ", ".join(f"{size:.1f} {name}" for name, size in memory.items()))
    lines.append(f"The layers ran with recompute={results['recompute']}.")
    lines.append(f"The first step ended {results['first_step_seconds']:.0f} s after the process started.")
    return "\n".join(lines)


def _report_profile(profile: Profile, kernels: int) -> str:
    total = sum(profile.kinds.values())
    lines = ["", f"In a profiled step with no wire, the GPU was idle for {profile.idle_share:.1%} of the time."]
    lines += [f"{ms:10,.1f} ms{ms / total:7.1%}  {kind}" for kind, ms in profile.kinds.items()]
    lines += [f"{each.ms:10,.1f} ms{each.calls:7,.0f}× {each.name[:100]}" for each in profile.kernels[:kernels]]
    return "\n".join(lines)
