"""Sets a job up, from its settings to its loop. The cheap checks come first."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import transformers

from moe_layer.lora.updates import factor_keys, find_updates
from moe_layer.nn.layer import moe_layers
from moe_layer.parallel import global_state_dict
from moe_layer.train import checkpoints, run_folder
from moe_layer.train.checkpoint_files import read_manifest
from moe_layer.train.config import Config
from moe_layer.train.data import Data, load_tokenizer
from moe_layer.train.engines import DTYPES, build_engine
from moe_layer.train.errors import blaming_input
from moe_layer.train.loop import Loop
from moe_layer.train.lora import base_may_move, plan_lora
from moe_layer.train.model import check_expert_count, files_of, new_model, resumed_model
from moe_layer.train.monitor import Monitor
from moe_layer.train.resume import fixed_settings, newest_checkpoint, require_agreement
from moe_layer.train.run_name import folder_of
from moe_layer.train.speed import choose_speed_settings
from moe_layer.train.world import World, stop_requests


def run(config: Config, world: World) -> None:
    if world.rank != 0:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    folder = folder_of(config)
    train = config.train
    config.run.dir = str(folder)
    train.precision = train.precision or ("bf16" if world.device.type == "cuda" else "fp32")
    train.recompute = train.asked_recompute()
    with run_folder.locked(folder, world):
        _run_in(folder, config, world)


def _run_in(folder: Path, config: Config, world: World) -> None:
    train = config.train
    assert train.precision is not None
    checkpoint = world.ask_first_rank(lambda: newest_checkpoint(folder))
    with blaming_input():
        saved: dict[str, Any] = read_manifest(checkpoint) if checkpoint else {"step": 0}
        if base_may_move(saved):
            saved["fixed"]["model.name"] = config.model.name

        def agreed_settings(data_fingerprint: str | None) -> dict[str, Any]:
            fixed = fixed_settings(config, world.size, data_fingerprint)
            if checkpoint is not None:
                require_agreement(checkpoint, saved["fixed"], fixed, config.checkpoint.allow_changes)
            return fixed

        agreed_settings(None)
        tokenizer = load_tokenizer(config.data, default=files_of(config.model, checkpoint))
        source = resumed_model(config, checkpoint) if checkpoint else new_model(config, tokenizer)
        check_expert_count(source, config.parallel.ep)
        lora = plan_lora(source, config, folder, resuming=checkpoint is not None)
        choices = choose_speed_settings(config, source, world, saved)
        data = _load_data(config, tokenizer, source.config.get_text_config().vocab_size, world)
        if world.any(data.fingerprint != world.ask_first_rank(lambda: data.fingerprint)):
            raise ValueError("the ranks read different data: give every node the same files under data.path")
        fixed = agreed_settings(data.fingerprint)
        if saved["step"] >= train.steps:
            if world.rank == 0:
                print(f"{folder} is already at step {saved['step']}. Go on with that run.dir and more train.steps.")
            return

        manifest = {"engine": config.engine.name, "world_size": world.size, "ep": config.parallel.ep, "fixed": fixed}
        manifest["config"] = asdict(config) | {"moe": source.moe}
        if lora is not None:
            engine, manifest["lora"] = lora.start(world, tokenizer, resuming=checkpoint is not None)
        else:
            engine = build_engine(source, config, world)
            if source.checkpoint is not None:
                checkpoints.load(source.checkpoint, engine, world, optimizer=checkpoint is not None)
    world.ask_first_rank(lambda: run_folder.record(folder, config, world, resuming=checkpoint is not None))

    saver = checkpoints.Saver(
        folder, engine, world, keep=config.checkpoint.keep, manifest=manifest, tokenizer=tokenizer
    )
    monitor = Monitor(
        folder,
        engine.model,
        device=world.device,
        steps=train.steps,
        start_step=saved["step"],
        wandb=config.wandb,
        config=asdict(config),
        dtype=DTYPES[train.precision],
        timeout=world.timeout,
    )
    with monitor, stop_requests() as stop_requested:
        for line in (*_describe(engine.model, config, world), *choices, f"Data: {data.summary}"):
            monitor.message(line)
        monitor.message(f"Resuming from {checkpoint}" if checkpoint else f"Writing to {folder}")
        Loop(config, folder, world, engine, data, monitor, saver).run(saved["step"] + 1, stop_requested)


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


def _describe(model: Any, config: Config, world: World) -> list[str]:
    shapes = global_state_dict(model)
    size = sum(shapes[name].numel() for name, _ in model.named_parameters())
    layers = [layer.config for _, layer in moe_layers(model)]
    moe = layers[0]
    ways = {"a load loss": moe.aux_loss_weight, "a selection bias": moe.bias_update_rate}
    balancing = " and ".join(way for way, on in ways.items() if on) or "nothing (see moe=load_loss, moe=loss_free)"
    lines = [
        f"Model: {model.config.architectures[0]}, {size:,} parameters, {len(layers)} MoE layers that choose "
        f"{moe.top_k} of {moe.num_experts} experts, balanced by {balancing}",
        f"Engine: {config.engine.name} on {world.size} × {world.device.type}, EP {config.parallel.ep}, "
        f"{config.train.precision}",
    ]
    if updates := find_updates(model):
        trained = sum(shapes[key].numel() for key in factor_keys(updates))
        rank, linears = next(iter(updates.values())).rank, len(updates) - 2 * len(layers)
        lines.append(
            f"LoRA: {trained:,} parameters train, at rank {rank} on the experts and on {linears} linear layers. "
            f"The frozen weights are {model.name_or_path}"
        )
        if config.model.name is None or not config.model.pretrained:
            lines.append("Warning: the frozen weights are random. To adapt a trained model, set model=OWNER/NAME")
    if "linear_attention" in (getattr(model.config, "layer_types", None) or ()):
        lines.append("Warning: this model's linear-attention layers carry their state across the borders of documents")
    return lines
