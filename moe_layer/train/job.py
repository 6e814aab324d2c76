"""Sets a job up, from its settings to its loop. The cheap checks come first."""

import math
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from moe_layer.hf.fast.recurrent import obstacle_to_packing
from moe_layer.hf.weights.saving import TrainedModel
from moe_layer.hf.weights.writer import DROPPABLE
from moe_layer.train.checkpoint import state as checkpoints
from moe_layer.train.checkpoint.capacity import check_room
from moe_layer.train.checkpoint.files import read_manifest
from moe_layer.train.checkpoint.resume import (
    fixed_settings,
    newest_checkpoint,
    of_the_weights,
    offering_the_one_before,
    require_agreement,
    sequences_drawn,
)
from moe_layer.train.data import Data, load_tokenizer
from moe_layer.train.engines.engine import DTYPES, Engine, build_engine
from moe_layer.train.errors import JobError, blaming_input
from moe_layer.train.launch.stopping import stop_requests
from moe_layer.train.launch.world import World
from moe_layer.train.loop import Loop
from moe_layer.train.models.lora import LoraPlan, base_may_move, plan_lora
from moe_layer.train.models.source import (
    Source,
    check_expert_count,
    files_of,
    new_model,
    origin_name,
    resumed_model,
    stop_at,
)
from moe_layer.train.models.summary import describe
from moe_layer.train.monitor import Monitor
from moe_layer.train.planning.resolve import choose_speed_settings
from moe_layer.train.planning.sizes import empty_model
from moe_layer.train.rebalancing import Rebalancer
from moe_layer.train.run import folder as run_folder
from moe_layer.train.run.lock import locked, require_shared
from moe_layer.train.run.name import folder_of
from moe_layer.train.settings.config import Config


@dataclass(frozen=True)
class _Inputs:
    """All that a job knows before it reads a weight."""

    checkpoint: Path | None  # the newest in run.dir
    saved: dict[str, Any]  # its manifest
    fixed: dict[str, Any]  # the settings that a later job must share
    tokenizer: Any
    source: Source
    lora: LoraPlan | None
    data: Data
    choices: list[str]  # lines about the speed settings


def run(config: Config, world: World) -> None:
    if world.rank != 0:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    folder = world.ask_first_rank(lambda: folder_of(config))  # before any setting is filled in
    train = config.train
    config.run.dir = str(folder)
    train.precision = train.precision or ("bf16" if world.device.type == "cuda" else "fp32")
    train.recompute = train.asked_recompute()
    if train.steps == 0:
        _evaluate(folder, config, world)
        return
    with locked(folder, world) as warnings:
        world.ask_first_rank(lambda: run_folder.claim(folder, world))
        if config.checkpoint.every:
            require_shared(folder, world)
        _train(folder, config, world, warnings)


def _train(folder: Path, config: Config, world: World, warnings: list[str]) -> None:
    train = config.train
    inputs = _open_inputs(folder, config, world)
    checkpoint, data, start_step = inputs.checkpoint, inputs.data, inputs.saved["step"]
    if checkpoint is not None:
        data.continue_from(start_step, sequences_drawn(inputs.saved))
    if train.epochs is not None:
        train.steps = data.steps_for(train.epochs)
    if start_step >= train.steps:
        if world.rank == 0:
            key = "train.steps" if train.epochs is None else "train.epochs"
            print(f"{folder} is already at step {start_step}. Go on with that run.dir and more {key}.")
        return

    engine, manifest = _start_engine(inputs, config, world, optimizer=checkpoint is not None)
    with blaming_input():
        lines = _check_exportable(engine.model, config, resuming=checkpoint is not None)
        rebalancer = Rebalancer(engine, config.parallel.rebalance_every)
        if checkpoint is not None and config.parallel.rebalance_every:
            checkpoints.load_if_there(checkpoint, rebalancer.state(), world)
    stop_at(engine.model, data.stop_ids)
    lines = [*describe(engine.model, config, world), *inputs.choices, f"Data: {data.summary}", *lines]
    if config.checkpoint.every:
        lines += check_room(checkpoints.state_of(engine), folder, config, world, start_step)
    lines += [*warnings, f"Resuming from {checkpoint}" if checkpoint else f"Writing to {folder}"]
    world.ask_first_rank(lambda: run_folder.record(folder, config, world, resuming=checkpoint is not None))

    saver = checkpoints.Saver(
        folder,
        engine,
        world,
        keep=config.checkpoint.keep,
        manifest=lambda step: {"drawn": data.drawn(step), **manifest},
        tokenizer=inputs.tokenizer,
        more_state=rebalancer.state,
    )
    with stop_requests() as stop_requested, _monitor(folder, engine, config, world, start_step) as monitor:
        for line in lines:
            monitor.message(line)
        loop = Loop(config, folder, world, engine, data, monitor, saver, rebalancer)
        world.finish_starting()
        loop.run(start_step + 1, stop_requested)
        loop.release_graphs()


def _evaluate(folder: Path, config: Config, world: World) -> None:
    """Takes no lock and leaves `folder` as it is, so it may run beside the job that trains there."""
    inputs = _open_inputs(folder, config, world)
    with blaming_input():
        batch = inputs.data.held_out()
    if batch is None:
        raise JobError(
            "train.steps=0 only evaluates, and nothing is held out: set data.eval_path or data.eval_fraction"
        )
    if inputs.lora is not None and inputs.lora.owns_base and inputs.lora.earlier is None:
        raise JobError(
            "train.steps=0 writes nothing, and new adapters need this model's weights written as their base. Evaluate "
            "without lora.*, or name what `moe-layer export` makes of the model"
        )
    engine, _ = _start_engine(inputs, config, world, optimizer=False)
    weights = inputs.source.checkpoint or (config.model.name if config.model.is_trained() else "random weights")
    config.wandb.mode = "off"
    with TemporaryDirectory() as scratch, _monitor(Path(scratch), engine, config, world, 0) as monitor:
        for line in (*describe(engine.model, config, world), *inputs.choices, f"Data: {inputs.data.summary}"):
            monitor.message(line)
        loop = Loop(config, Path(scratch), world, engine, inputs.data, monitor)
        world.finish_starting()
        loss = loop.evaluate(batch)
        perplexity = math.inf if loss > 700 else math.exp(loss)
        monitor.message(
            f"Held-out loss {loss:.6f}, perplexity {perplexity:,.2f}, over {batch.targets:,} targets, with {weights}"
        )


def _open_inputs(folder: Path, config: Config, world: World) -> _Inputs:
    checkpoint = world.ask_first_rank(lambda: newest_checkpoint(folder))
    with blaming_input():
        saved: dict[str, Any] = read_manifest(checkpoint) if checkpoint else {"step": 0}
        if base_may_move(saved):
            saved["fixed"]["model.name"] = config.model.name

        def agreed_settings(data_fingerprint: str | None) -> dict[str, Any]:
            fixed = fixed_settings(config, world.size, data_fingerprint)
            if checkpoint is not None:
                before, now = (each if config.train.steps else of_the_weights(each) for each in (saved["fixed"], fixed))
                require_agreement(checkpoint, before, now, config.checkpoint.allow_changes, saved["format"])
            return fixed

        agreed_settings(None)
        tokenizer = load_tokenizer(config.data, default=files_of(config.model, checkpoint))
        source = resumed_model(config, checkpoint) if checkpoint else new_model(config, tokenizer)
        check_expert_count(source, config.parallel.ep)
        lora = plan_lora(source, config, folder, resuming=checkpoint is not None)
        choices = choose_packing(config, source) + choose_speed_settings(config, source, world, saved)
        data = _load_data(config, tokenizer, source.config.get_text_config().vocab_size, world)
        if len(set(world.gather(data.fingerprint))) > 1:
            raise ValueError("the ranks read different data: give every node the same files under data.path")
        return _Inputs(checkpoint, saved, agreed_settings(data.fingerprint), tokenizer, source, lora, data, choices)


def choose_packing(config: Config, source: Source) -> list[str]:
    obstacle = obstacle_to_packing(empty_model(source))
    if obstacle is not None and config.data.pack:
        raise ValueError(f"data.pack=true would let documents see each other: {obstacle}")
    if config.data.pack is not None:
        return []
    config.data.pack = obstacle is None
    return [] if obstacle is None else [f"Each document gets rows of its own: {obstacle}"]


def _start_engine(inputs: _Inputs, config: Config, world: World, *, optimizer: bool) -> tuple[Engine, dict[str, Any]]:
    """The engine with its weights, and perhaps its optimizer's state, loaded; and what its manifests will hold."""
    source = inputs.source
    manifest: dict[str, Any] = {"engine": config.engine.name, "world_size": world.size, "ep": config.parallel.ep}
    manifest |= {"fixed": inputs.fixed, "config": asdict(config) | {"moe": source.moe}, "origin": origin_name(source)}
    with blaming_input(), offering_the_one_before(inputs.checkpoint):
        if inputs.lora is not None:
            engine, manifest["lora"] = inputs.lora.start(world, inputs.tokenizer, resuming=optimizer)
        else:
            engine = build_engine(source, config, world)
            if source.checkpoint is not None:
                checkpoints.load(source.checkpoint, engine, world, optimizer=optimizer)
    return engine, manifest


def _check_exportable(model: Any, config: Config, *, resuming: bool) -> list[str]:
    """Refuses a job of which no export could be made, or returns a warning of what an export would have to drop."""
    required = config.checkpoint.exportable
    required = config.model.is_trained() and not resuming if required is None else required
    warning = []
    for drop in ((), DROPPABLE):
        try:
            TrainedModel(model, drop)
            break
        except ValueError as error:
            if drop and required:
                remedy = "To train all the same, set checkpoint.exportable=false"
                raise ValueError(f"this job could not be exported: {error}. {remedy}") from error
            warning = [f"Warning: `moe-layer export` will refuse this run as it is: {error}"]
    return warning


def _monitor(folder: Path, engine: Engine, config: Config, world: World, start_step: int) -> Monitor:
    assert config.train.precision is not None
    return Monitor(
        folder,
        engine.model,
        device=world.device,
        steps=config.train.steps,
        start_step=start_step,
        wandb=config.wandb,
        config=asdict(config),
        dtype=DTYPES[config.train.precision],
        timeout=world.timeout,
    )


def _load_data(config: Config, tokenizer: Any, vocab_size: int, world: World) -> Data:
    train = config.train
    assert train.micro_batch_size is not None
    return Data(
        config.data,
        tokenizer,
        seq_len=train.seq_len,
        global_batch_size=train.global_batch_size,
        micro_batch_size=train.micro_batch_size,
        seed=train.seed,
        rank=world.rank,
        world_size=world.size,
        vocab_size=vocab_size,
    )
