"""Sets a job up, from its command to its loop."""

import functools
import math
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch.distributed as dist
import transformers

from moe_layer.hf.weights.saving import TrainedModel
from moe_layer.train.adapters import start_with_adapters
from moe_layer.train.checkpoint import state as checkpoints
from moe_layer.train.checkpoint.capacity import check_room
from moe_layer.train.checkpoint.manifest import offering_the_one_before
from moe_layer.train.checkpoint.saver import Saver
from moe_layer.train.data import Data
from moe_layer.train.engines.engine import DTYPES, Engine, build_engine
from moe_layer.train.errors import DivergedError, JobError, blaming_input
from moe_layer.train.launch.host_memory import least_share_of_host_memory
from moe_layer.train.launch.restarting import plan_ceiling, restarting_if_memory_runs_out
from moe_layer.train.launch.stopping import stop_requests
from moe_layer.train.launch.world import World
from moe_layer.train.loop import Loop
from moe_layer.train.models.source import agree_on_revision, origin_name, stop_at
from moe_layer.train.models.summary import describe
from moe_layer.train.monitor import Monitor
from moe_layer.train.planning.resolve import Hardware, Resolved, resolve
from moe_layer.train.rebalancing import Rebalancer
from moe_layer.train.run import folder as run_folder
from moe_layer.train.run import messages
from moe_layer.train.run.agreement import fixed_settings
from moe_layer.train.run.exportable import check_exportable
from moe_layer.train.run.lock import locked, require_shared
from moe_layer.train.run.name import folder_of
from moe_layer.train.run.request import Request, find_start, request_of
from moe_layer.train.samples import Sampler
from moe_layer.train.settings.command import Command
from moe_layer.train.settings.config import Config, changed


def run(command: Command, world: World) -> bool:
    """Returns False if the job was told to stop."""
    if world.rank != 0:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    folder = world.ask_first_rank(lambda: folder_of(command))
    if command.config.train.steps == 0:
        _evaluate(*_prepare(command, folder, world), world)
        return True
    with locked(folder, world):
        world.ask_first_rank(lambda: run_folder.claim(folder, world))
        request, job, data = _prepare(command, folder, world)
        with restarting_if_memory_runs_out(folder, job.plan.next_peak_bytes if job.plan else None):
            return _train(request, job, data, world)


def _prepare(command: Command, folder: Path, world: World) -> tuple[Request, Resolved, Data]:
    start = world.ask_first_rank(lambda: find_start(command, folder))
    on_gloo, host_bytes = dist.get_backend() == "gloo", least_share_of_host_memory(world)
    with blaming_input():
        request = request_of(command, start, world.size)
        agree_on_revision(request.config.model, start.saved.checkpoint if start.saved else None)
        if request.config.train.steps and request.config.checkpoint.saves:
            require_shared(folder, world)
        hardware = Hardware(world.size, world.gpu_bytes, on_gloo, world.rank, plan_ceiling(folder), host_bytes)
        job = resolve(request, hardware)
    assert job.data is not None
    if len(set(world.gather(job.data.fingerprint))) > 1:
        raise JobError("the ranks read different data: give every node the same files under data.path")
    choices = world.gather((job.config.train, job.config.parallel))
    if odd := [rank for rank, theirs in enumerate(choices) if theirs != choices[0]]:
        raise JobError(f"rank {odd[0]} has other settings than rank 0: run the same command on every node")
    return request, job, job.data


def _train(request: Request, job: Resolved, data: Data, world: World) -> bool:
    config, start, saved = job.config, request.start, request.start.saved
    folder, start_step = start.folder, saved.step if saved else 0
    if start_step >= config.train.steps:
        if world.rank == 0:
            print(messages.nothing_left(start, config, data))
        return True

    engine, manifest = _start_engine(request, job, world, optimizer=saved is not None)
    with blaming_input():
        warnings = check_exportable(functools.partial(TrainedModel, engine.model), config, is_new=saved is None)
        rebalancer = Rebalancer(engine, config.parallel.rebalance_every)
        if saved is not None and config.parallel.rebalance_every:
            checkpoints.load_if_there(saved.checkpoint, rebalancer.state(), world)
    stop_at(engine.model, data.stop_ids)
    lines = _opening_lines(job, data, engine, world)
    if config.checkpoint.saves:
        lines += check_room(checkpoints.state_of(engine), folder, config, world, start_step)
    lines += [*warnings, *messages.starting(start, config, job.source.checkpoint)]
    is_resumed = saved is not None and not start.branches
    world.ask_first_rank(lambda: run_folder.record(folder, config, world, resuming=is_resumed))

    saver = Saver(
        folder,
        config.checkpoint,
        config.train.steps,
        world,
        tensors=lambda: rebalancer.state() | checkpoints.state_of(engine),  # The first puts the experts in order.
        manifest=lambda step: {"data": data.state(step), **manifest},
        write_files=functools.partial(_write_model_files, engine.model, job.tokenizer),
    )
    with stop_requests() as stop_requested, _monitor(folder, engine, config, world, start_step) as monitor:
        for line in lines:
            monitor.message(line)
        loop = Loop(config, folder, world, engine, data, monitor, saver, rebalancer, _sampler(job, data, engine, world))
        world.finish_starting()
        try:
            loop.run(start_step + 1, stop_requested)
        except DivergedError:  # Every rank raises it, and a sweep goes on.
            loop.close()
            raise
        loop.close()
        return not world.any(stop_requested.is_set())


def _evaluate(request: Request, job: Resolved, data: Data, world: World) -> None:
    """Takes no lock and leaves the run's folder as it is, so it may run beside the job that trains there."""
    engine, _ = _start_engine(request, job, world, optimizer=False)
    config = changed(job.config, {"wandb.mode": "off", "run.tensorboard": False})
    weights = job.source.checkpoint or (config.model.name if config.model.is_trained() else "random weights")
    with TemporaryDirectory() as scratch, _monitor(Path(scratch), engine, config, world, 0) as monitor:
        for line in _opening_lines(job, data, engine, world):
            monitor.message(line)
        loop = Loop(config, Path(scratch), world, engine, data, monitor, sampler=_sampler(job, data, engine, world))
        world.finish_starting()
        loop.report_samples(request.start.saved.step if request.start.saved else 0)
        evaluation = loop.evaluate_held_out()
        loop.close()
        assert evaluation is not None
        loss, targets, by_source = evaluation
        for name, own in by_source.items():
            monitor.message(f"Held-out loss of {name}: {own:.6f}")
        perplexity = math.inf if loss > 700 else math.exp(loss)
        monitor.message(
            f"Held-out loss {loss:.6f}, perplexity {perplexity:,.2f}, over {targets:,} targets, with {weights}"
        )


def _start_engine(request: Request, job: Resolved, world: World, *, optimizer: bool) -> tuple[Engine, dict[str, Any]]:
    """The engine with its weights, and perhaps its optimizer's state, loaded; and what its manifests will hold."""
    config, source, start = job.config, job.source, request.start
    manifest: dict[str, Any] = {
        "engine": config.engine.name,
        "world_size": world.size,
        "ep": config.parallel.ep,
        "origin": origin_name(source),
        "presets": request.presets,
        "asked": asdict(request.config),
        "config": asdict(config) | {"moe": source.moe},
        "fixed": fixed_settings(config, world.size, job.data.fingerprint if job.data else None),
    }
    own_checkpoint = start.saved.checkpoint if start.saved and not start.branches else None
    with blaming_input(), offering_the_one_before(own_checkpoint):
        if job.lora is not None:
            engine, manifest["lora"] = start_with_adapters(job.lora, world, job.tokenizer, resuming=optimizer)
        else:
            engine = build_engine(source, config, world)
            if source.checkpoint is not None:
                checkpoints.load(source.checkpoint, engine, world, optimizer=optimizer)
    return engine, manifest


def _opening_lines(job: Resolved, data: Data, engine: Engine, world: World) -> list[str]:
    tokenizer = f"Tokenizer: {job.tokenizer.name_or_path}, with {len(job.tokenizer):,} entries"
    return [*describe(engine.model, job.config, world), *job.notes, tokenizer, f"Data: {data.summary}"]


def _sampler(job: Resolved, data: Data, engine: Engine, world: World) -> Sampler | None:
    return Sampler(job.config.train, data, engine.model, world) if job.config.train.samples else None


def _write_model_files(model: Any, tokenizer: Any, folder: Path) -> None:
    """What transformers needs to rebuild the model around a checkpoint's tensors."""
    model.config.save_pretrained(folder)
    if getattr(model, "generation_config", None) is not None:
        model.generation_config.to_json_file(folder / "generation_config.json")
    tokenizer.save_pretrained(folder)


def _monitor(folder: Path, engine: Engine, config: Config, world: World, start_step: int) -> Monitor:
    assert config.train.precision is not None
    return Monitor(
        folder,
        engine.model,
        device=world.device,
        steps=config.train.steps,
        start_step=start_step,
        wandb=config.wandb,
        tensorboard=config.run.tensorboard,
        config=asdict(config),
        dtype=DTYPES[config.train.precision],
        timeout=world.timeout,
    )
