"""`moe-layer plan`: what a job would choose on given GPUs, and what it would need."""

import argparse
import math

from moe_layer.core.checks import require, require_int
from moe_layer.train.data import load_tokenizer
from moe_layer.train.errors import JobError
from moe_layer.train.models.source import check_expert_count, new_model
from moe_layer.train.planning import Plan, Storage, plan_job, plan_storage
from moe_layer.train.planning.memory import GIB
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.config import Config, check

_GB_AS_SOLD = 0.99 * GIB  # an H100 of "80 GB" has 79.2 GiB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, gpu_memory=80)
    parser.epilog = (
        "example: moe-layer plan model=qwen3-30b-a3b parallel.ep=8 --gpus 8 --gpu-memory 80\n"
        "The exit status is 1 if the job does not fit."
    )


def add_job_arguments(parser: argparse.ArgumentParser, *, gpu_memory: float | None) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="the trainer's settings")
    parser.add_argument("--gpus", type=int, default=None, help="on all nodes (default: parallel.ep)")
    described = f"of one GPU, as it is sold (default: {gpu_memory or 'that of this GPU'})"
    parser.add_argument("--gpu-memory", type=float, default=gpu_memory, metavar="GB", help=described)
    parser.add_argument("--config-dir", help="a folder with presets of your own")


def parsed_settings(args: argparse.Namespace) -> Config:
    try:
        config = parse([*args.settings, *([] if args.config_dir is None else [f"--config-dir={args.config_dir}"])])
    except JobError as error:
        raise ValueError(str(error)) from error
    assert config is not None
    return config


def job_of(args: argparse.Namespace) -> tuple[Config, int]:
    """The checked settings, and the number of ranks."""
    if args.gpu_memory is not None:
        require(2 <= args.gpu_memory < math.inf, "--gpu-memory", "a number of GB, at least 2", args.gpu_memory)
    config = parsed_settings(args)
    ranks = config.parallel.ep if args.gpus is None else args.gpus
    require_int("parallel.ep" if args.gpus is None else "--gpus", ranks, 1)
    check(config, ranks)
    return config, ranks


def gpu_bytes(args: argparse.Namespace) -> int:
    return int(args.gpu_memory * _GB_AS_SOLD)


def run(args: argparse.Namespace) -> int:
    config, ranks = job_of(args)
    # Only a preset takes sizes from the tokenizer.
    source = new_model(config, load_tokenizer(config.data) if config.model.name is None else None)
    check_expert_count(source, config.parallel.ep)
    plan = plan_job(config, source, ranks, gpu_bytes(args))
    print(f"{ranks} × {args.gpu_memory:g} GB, EP {config.parallel.ep}, rows of {config.train.seq_len:,} tokens")
    print("\n".join(_report(plan, plan_storage(config, source, ranks))))
    return 0 if plan.fits else 1


def _report(plan: Plan, storage: Storage) -> list[str]:
    def table(title: str, rows: dict[str, int]) -> list[str]:
        return ["", f"{title:34}{'GiB':>9}", *(f"  {name:32}{size / GIB:9,.1f}" for name, size in rows.items())]

    elsewhere = {
        "host memory, for each GPU": storage.host_bytes,
        "one checkpoint": storage.checkpoint_bytes,
        "the run's folder, at most": storage.disk_bytes,
    }
    return [
        *plan.choices(),
        *table("On each GPU", plan.parts | {"peak": plan.peak_bytes, "usable": plan.usable_bytes}),
        *table("Elsewhere", elsewhere),
        "",
        "This job fits." if plan.fits else f"{plan.advice()}.",
    ]
