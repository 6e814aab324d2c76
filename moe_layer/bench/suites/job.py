"""`moe-layer bench job`: one rank of a training job, through `train.py`, Trainer, TRL or a user's loop.

On its own it runs rank 0 beside stand-ins for the others. Under torchrun it runs the real ranks, on their real wire.
"""

import argparse
import importlib
import io
import json
import math
import statistics
import sys
import time
from contextlib import AbstractContextManager, closing, nullcontext, redirect_stdout
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import psutil
import torch
import torch.distributed as dist

from moe_layer.bench import timing
from moe_layer.bench.forced_routing import REBALANCED, SKEWED, route_evenly, skew_routing
from moe_layer.bench.interfaces.base import Interface, Job
from moe_layer.bench.job_report import report, report_profile
from moe_layer.bench.lone_rank import RandomDocuments, lone_world, random_model
from moe_layer.bench.mirror import Link, mirror_peers
from moe_layer.bench.trace import read_trace
from moe_layer.core.checks import require, require_int
from moe_layer.metrics.record import Record
from moe_layer.step.buckets import bucket_of
from moe_layer.step.layers import layers_of
from moe_layer.train.commands.plan import add_job_arguments, gpu_bytes, job_of
from moe_layer.train.errors import JobError, explaining_failures
from moe_layer.train.launch.allocator import grow_in_place
from moe_layer.train.launch.world import Launch, World
from moe_layer.train.planning import plan_job
from moe_layer.train.planning.memory import GIB, usable_bytes
from moe_layer.train.planning.resolve import Hardware, resolve
from moe_layer.train.run.request import Request
from moe_layer.train.settings.config import Config, changed

_WARM_UP_STEPS = 3  # enough to compile, rehearse and capture, with one micro-batch a step
_TRL_PADDING = 128  # it may pad each sequence to a multiple of this
_INTERFACES = {  # imported only when chosen
    "train": "train.Train",
    "trainer": "trainers.UnderTrainer",
    "trl": "trainers.UnderTrl",
    "loop": "loop.OwnLoop",
}


class _Condition(NamedTuple):
    link: Link | None = None
    load: float = 1.0  # of rank 0, over the mean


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
    parser.add_argument(
        "--routing",
        choices=("even", "skewed"),
        default="even",
        help="skewed also times the busiest rank under an uneven router, without rebalancing and with it (%(default)s)",
    )
    wires = parser.add_mutually_exclusive_group()
    wires.add_argument("--no-link", action="store_true", help="skip the run on the modelled link")
    wires.add_argument("--only-link", action="store_true", help="skip the run with no wire")
    parser.add_argument("--short-warm-up", action="store_true", help="warm up on few micro-batches of short documents")
    parser.add_argument("--no-profile", action="store_true", help="skip the profiled step")
    parser.add_argument("--kernels", type=int, default=0, metavar="N", help="also list the N slowest kernels")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.epilog = "example: moe-layer bench job model=qwen3-30b-a3b parallel.ep=8 train.global_batch_size=128"


def run(args: argparse.Namespace) -> int:
    for option, minimum in (("steps", 1), ("document_tokens", 0), ("kernels", 0)):
        require_int(f"--{option.replace('_', '-')}", getattr(args, option), minimum)
    launch = Launch()
    if launch.launched:
        require(args.gpus in (None, launch.size), "--gpus", f"left out under torchrun, or {launch.size}", args.gpus)
        args.gpus = launch.size
    request, ranks = job_of(args, resumes=False)
    config = request.config
    require(config.engine.name == "fsdp", "engine", "fsdp for bench job", config.engine.name)
    if args.through in ("trainer", "trl") and (config.optimizer.name, config.optimizer.precision) != ("adamw", "fp32"):
        raise ValueError(f"--through {args.through} uses Trainer's own AdamW, so leave optimizer.* out")
    if args.through == "train":
        grow_in_place()
    try:
        with explaining_failures(), _world(launch, config, ranks) as world, TemporaryDirectory() as folder:
            with redirect_stdout(sys.stdout if world.rank == 0 else io.StringIO()):
                results = _measure(request, world, Path(folder), args, is_alone=not launch.launched)
            if args.json and world.rank == 0:
                args.json.write_text(json.dumps(results, indent=2) + "\n")
    except JobError as error:
        raise ValueError(str(error)) from error
    return 0


def _world(launch: Launch, config: Config, ranks: int) -> AbstractContextManager[World]:
    if launch.launched:
        return launch.join(config.train.device, timedelta(seconds=config.parallel.timeout))
    return lone_world(ranks, torch.device("cpu") if config.train.device == "cpu" else timing.default_device())


def _measure(
    request: Request, world: World, folder: Path, args: argparse.Namespace, *, is_alone: bool
) -> dict[str, Any]:
    device, on_gpu = world.device, world.device.type == "cuda"
    results: dict[str, Any] = {"version": 1, "environment": timing.environment(device, "transformers"), "wires": {}}
    results |= {"ranks": world.size, "through": args.through, "document_tokens": args.document_tokens}
    print(timing.describe(results["environment"]))
    who = "Rank 0" if is_alone else "All ranks"
    print(f"{who} of {world.size}, through {args.through}, with random weights and forced routing")
    size = (_limit_memory(device, world.size, args) if is_alone else world.gpu_bytes) if on_gpu else None
    hardware = Hardware(world.size, size, talks_through_host=dist.get_backend() == "gloo", rank=world.rank)
    job = resolve(request, hardware, for_weights=False, for_data=False)
    print(*job.notes, sep="\n", flush=True)
    config = changed(job.config, {"train.steps": 0, "train.eval_every": 0, "train.profile_step": None})
    train, (planned, source) = config.train, random_model(config)
    conditions = _conditions(config, world, args, is_alone)
    if args.through in ("trainer", "trl") and train.global_batch_size % (world.size * (train.micro_batch_size or 1)):
        raise ValueError(f"--through {args.through} gives every rank batches of its own: raise train.global_batch_size")

    data = RandomDocuments(config, world, source.config.get_text_config().vocab_size, args.document_tokens)
    module, name = _INTERFACES[args.through].split(".")
    kind = getattr(importlib.import_module(f"moe_layer.bench.interfaces.{module}"), name)
    steps = len(conditions) * (_WARM_UP_STEPS + args.steps) + 1
    with closing(kind(Job(config, source, world, data, folder), steps)) as interface:
        run_tokens = -(-(train.seq_len + -train.seq_len % _TRL_PADDING) // config.parallel.cp_size)
        route_evenly(interface.model, bucket_of((train.micro_batch_size or 1) * run_tokens), device)
        if args.short_warm_up:
            later = (_WARM_UP_STEPS + index * (args.steps + 1) for index in range(len(conditions)))
            data.short_steps = {*range(1, _WARM_UP_STEPS), *later}
        for name, condition in conditions.items():
            if is_alone:
                mirror_peers(interface.model, device, condition.link, load=condition.load)
            elif condition.load != 1:
                skew_routing(interface.model, config.parallel.ep, condition.load)
            with _host_link(config, condition, device):
                _time(interface, name, args.steps, results)
        results |= {name: getattr(layers_of(interface.model), name, None) for name in ("recompute", "spared_layers")}
        if size is not None:
            results["memory_gib"] = {
                "reserved": torch.cuda.max_memory_reserved(device) / GIB,
                "allocated": torch.cuda.max_memory_allocated(device) / GIB,
                "planned": plan_job(config, planned, world.size, size).peak_bytes / GIB,
            }
        if world.rank == 0:
            print(report(results), flush=True)
        if on_gpu and not args.no_profile:  # last, since a profiled process launches more slowly
            interface.advance(2, (trace := folder / "trace.json") if world.rank == 0 else None)
            if world.rank == 0 and (profile := read_trace(trace)):
                results |= {"idle_share": profile.idle_share, "kernel_ms": profile.kinds}
                print(report_profile(profile, args.kernels))
        interface.release_graphs()
    return results | {"config": asdict(job.config)}


def _host_link(config: Config, condition: _Condition, device: torch.device) -> AbstractContextManager[None]:
    if condition.link is None or not config.optimizer.offload:
        return nullcontext()
    from moe_layer.bench.host_link import sharing_the_hosts_link  # imports Triton

    return sharing_the_hosts_link(device)


def _time(interface: Interface, name: str, steps: int, results: dict[str, Any]) -> None:
    warm_up = 1  # a new wire needs new graphs
    if not results["wires"]:
        interface.advance(1)
        results["first_step_seconds"] = time.time() - psutil.Process().create_time()
        warm_up = _WARM_UP_STEPS - 1
    results["wires"][name] = _speed(interface.advance(warm_up + steps)[warm_up:])
    interface.release_graphs()


def _limit_memory(device: torch.device, ranks: int, args: argparse.Namespace) -> int:
    """Keeps the allocator out of the room that a real rank's CUDA context and NCCL take. Returns the GPU's size."""
    actual = torch.cuda.get_device_properties(device).total_memory
    size = actual if args.gpu_memory is None else min(gpu_bytes(args), actual)
    torch.cuda.set_per_process_memory_fraction(usable_bytes(size, ranks) / actual, device)
    return size


def _conditions(config: Config, world: World, args: argparse.Namespace, is_alone: bool) -> dict[str, _Condition]:
    conditions = {"no wire" if is_alone else "real wire": _Condition()}
    if is_alone and world.size > 1 and world.device.type == "cuda" and not args.no_link:
        from moe_layer.bench.link import ModelledLink  # imports Triton

        conditions = {"modelled link": _Condition(ModelledLink(world.device)), **({} if args.only_link else conditions)}
    if args.routing == "skewed":
        if config.parallel.ep == 1 or (is_alone and config.parallel.dispatch != "fixed"):
            raise ValueError(
                "--routing skewed needs parallel.ep above 1 and, unless under torchrun, parallel.dispatch=fixed"
            )
        name, even = next(iter(conditions.items()))
        conditions[f"{name}, skewed"] = even._replace(load=SKEWED)
        conditions[f"{name}, skewed and rebalanced"] = even._replace(load=REBALANCED)
    return conditions


def _speed(records: list[Record]) -> dict[str, float]:
    """Only rank 0 has records."""
    if any(record.get("skipped") or not math.isfinite(record.get("grad_norm", 0)) for record in records):
        raise JobError("the gradient was not finite, so a step was skipped and its time would mislead")
    keys = ("tokens_per_s_per_gpu", "mfu", "time/step_ms", "time/optimizer_ms", "comm/exposed_ms")
    return {key: statistics.median(record[key] for record in records) for key in keys if records and key in records[0]}
