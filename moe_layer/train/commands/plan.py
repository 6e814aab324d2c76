"""`moe-layer plan`: what a job would choose on given GPUs, and what it would need."""

import argparse
import math
from collections.abc import Collection

from moe_layer.core.checks import require, require_int
from moe_layer.hf.weights.writer import Export
from moe_layer.lora import add_lora
from moe_layer.train.engines.checks import check_engine
from moe_layer.train.errors import JobError
from moe_layer.train.models.lora import Adapted, new_settings
from moe_layer.train.models.summary import describe_layout
from moe_layer.train.planning import Plan, Storage, plan_storage
from moe_layer.train.planning.memory import GIB
from moe_layer.train.planning.resolve import DoesNotFitError, Hardware, Resolved, resolve
from moe_layer.train.planning.sizes import empty_model
from moe_layer.train.run.exportable import check_exportable
from moe_layer.train.run.folder import require_ours
from moe_layer.train.run.name import folder_of
from moe_layer.train.run.request import Request, Start, find_start, request_of
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.command import Command
from moe_layer.train.settings.config import DEFAULTS, Config, by_key

_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60), ("seconds", 1))
_GB_AS_SOLD = 79.17 / 80 * GIB  # an H100 of "80 GB" has just under 79.2 GiB


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, gpu_memory=80)
    parser.add_argument("--no-data", action="store_true", help="do not read the data, which a job tokenises once")
    parser.epilog = (
        "example: moe-layer plan model=qwen3-30b-a3b parallel.ep=8 --gpus 8 --gpu-memory 80\n"
        "The exit status is 1 if the job does not fit."
    )


def add_job_arguments(parser: argparse.ArgumentParser, *, gpu_memory: float | None) -> None:
    add_settings_arguments(parser)
    parser.add_argument("--gpus", type=int, default=None, help="on all nodes (default: as parallel.ep and .cp need)")
    described = f"of one GPU, as it is sold (default: {gpu_memory or 'that of this GPU'})"
    parser.add_argument("--gpu-memory", type=float, default=gpu_memory, metavar="GB", help=described)


def add_settings_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="the trainer's settings")
    parser.add_argument("--config-dir", help="a folder with presets of your own")
    parser.add_argument("--config-path", help="a folder with a whole config, such as a run's")
    parser.add_argument("--config-name", help="of that config (default: config)")


def command_of(args: argparse.Namespace) -> Command:
    flags = {"dir": args.config_dir, "path": args.config_path, "name": args.config_name}
    try:
        command = parse([*args.settings, *(f"--config-{name}={value}" for name, value in flags.items() if value)])
    except JobError as error:
        raise ValueError(str(error)) from error
    assert command is not None
    return command


def job_of(args: argparse.Namespace, *, resumes: bool = True) -> tuple[Request, int]:
    """The checked settings, and the number of ranks. Without `resumes`, no run that exists is looked at."""
    if args.gpu_memory is not None:
        require(2 <= args.gpu_memory < math.inf, "--gpu-memory", "a number of GB, at least 2", args.gpu_memory)
    if args.gpus is not None:
        require_int("--gpus", args.gpus, 1)
    command = command_of(args)
    request = request_of(command, find_start(command) if resumes else Start(folder_of(command)), args.gpus)
    return request, args.gpus or request.config.parallel.fewest_ranks


def gpu_bytes(args: argparse.Namespace) -> int:
    return int(args.gpu_memory * _GB_AS_SOLD)


def run(args: argparse.Namespace) -> int:
    request, ranks = job_of(args)
    require_ours(request.start.folder)
    # A job that names no data is a question about sizes, which needs no tokenizer either.
    settings = by_key(request.config)
    reads_data = not args.no_data and any(settings[key] != DEFAULTS[key] for key in settings if key.startswith("data."))
    try:
        job = resolve(request, Hardware(ranks, gpu_bytes(args)), for_data=reads_data)
    except DoesNotFitError as error:
        job = error.job
    warnings = _rehearse_start(job, request, ranks)
    config, plan = job.config, job.plan
    assert plan is not None
    print(f"{ranks} × {args.gpu_memory:g} GB, {describe_layout(config)}, sequences of {config.train.seq_len:,} tokens")
    data = f"{job.data.summary}. The run ends at step {config.train.steps:,}" if job.data else "not read, nor checked"
    print(*request.notes, f"Data: {data}", *warnings, sep="\n")
    print(*_report(plan, plan_storage(config, job.source, ranks), config, ranks), sep="\n")
    return 0 if plan.fits else 1


def _rehearse_start(job: Resolved, request: Request, ranks: int) -> list[str]:
    """Makes the checks that a job makes of its model, on one without weights. Returns their warnings."""
    model = empty_model(job.source)

    def prepare_export(drop: Collection[str]) -> Export:
        return Export(model, model.state_dict(), dtype=None, drop=drop)

    warnings = check_exportable(prepare_export, job.config, is_new=request.start.saved is None)
    if (lora := job.lora) is not None:
        adapted = Adapted(model.config, job.source.moe, lora.base, {}, job.config)
        settings = new_settings(job.config.lora, adapted) if lora.earlier is None else lora.earlier["settings"]
        add_lora(model, **settings)
    check_engine(model, job.config, ranks)
    return warnings


def _report(plan: Plan, storage: Storage, config: Config, ranks: int) -> list[str]:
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
        _speed(plan, config, ranks),
        "This job fits." if plan.fits else f"{plan.advice()}.",
    ]


def _speed(plan: Plan, config: Config, ranks: int) -> str:
    """The range goes from sequences of one document to sequences of short ones."""
    train = config.train

    def span(low: str, high: str) -> str:
        return low if low == high else f"{low} to {high}"

    tokens = train.global_batch_size * train.seq_len / ranks
    rates = span(*(f"{float(f'{tokens / seconds:.2g}'):,.0f}" for seconds in reversed(plan.step_seconds)))
    longest = train.steps * plan.step_seconds[1]
    unit, size = next(each for each in _UNITS if longest >= 2 * each[1] or each is _UNITS[-1])
    times = span(*(f"{float(f'{train.steps * seconds / size:.2g}'):g}" for seconds in plan.step_seconds))
    return f"On H100s, roughly {rates} tokens a second on each GPU, and {times} {unit} for {train.steps:,} steps."
