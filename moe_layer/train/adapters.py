"""Starts the engine of a LoRA job, on its frozen weights and with the adapters that it goes on from."""

import gc
from dataclasses import replace
from typing import Any

from moe_layer import hf
from moe_layer.hf.weights.digest import digest_of_frozen
from moe_layer.hf.weights.writer import DROPPABLE
from moe_layer.lora import load_adapter
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.train.checkpoint import state as checkpoints
from moe_layer.train.engines.engine import Engine, build_engine
from moe_layer.train.launch.world import World
from moe_layer.train.models.lora import MOVED_REMEDY, Adapted, LoraPlan, layers_to_adapt, new_settings
from moe_layer.train.models.lora_base import adapted_in
from moe_layer.train.models.source import stock_config


def start_with_adapters(
    plan: LoraPlan, world: World, tokenizer: Any, *, resuming: bool
) -> tuple[Engine, dict[str, Any]]:
    """The engine with its weights loaded, and the `lora` entry of its checkpoints' manifest."""
    job, checkpoint = plan.job, plan.plain.checkpoint
    source = Adapted(plan.plain.config, plan.plain.moe, plan.base, {}, job, plan.quantize)
    if plan.earlier is not None:
        assert checkpoint is not None
        settings, layers = plan.earlier["settings"], adapted_in(CheckpointReader(checkpoint).tensors)
    else:
        if plan.owns_base:
            _write_base(plan, world, tokenizer)
            source = replace(source, config=stock_config(str(plan.base), None))
        settings = new_settings(job.lora, source)
        layers = layers_to_adapt(source, settings["modules"])
    engine = build_engine(replace(source, settings=settings | {"modules": layers}), job, world)
    digest = digest_of_frozen(engine.model)

    if plan.earlier is not None:
        assert checkpoint is not None
        if digest != plan.earlier["digest"] and isinstance(plan.base, int):
            raise ValueError(f"the random weights of {checkpoint} come out otherwise on this device or torch")
        if digest != plan.earlier["digest"]:
            raise ValueError(
                f"the weights of {plan.base} are not those that {checkpoint} was trained on. {MOVED_REMEDY}"
            )
        checkpoints.load(checkpoint, engine, world, optimizer=resuming)
    elif checkpoint is not None:
        checkpoints.load_buffers(checkpoint, engine.model, world)  # the base's files may have no place for them
    if job.lora.adapter is not None and plan.earlier is None:
        load_adapter(engine.model, job.lora.adapter)
        engine.adopt_weights()
    entry = {"base": None if plan.owns_base else plan.base, "digest": digest, "settings": settings}
    entry |= {"base": None, "random_seed": plan.base} if isinstance(plan.base, int) else {}
    return engine, entry | ({} if plan.quantize is None else {"quantize": plan.quantize})


def _write_base(plan: LoraPlan, world: World, tokenizer: Any) -> None:
    """Random and upcycled weights are in no file, and another run deletes its checkpoints as it goes on."""
    model = plan.plain.build(ep_size=plan.job.parallel.ep, device=world.device)
    if plan.plain.checkpoint is not None:
        checkpoints.load_weights(plan.plain.checkpoint, model, world)
    try:
        hf.save_pretrained(model, str(plan.base), tokenizer=tokenizer, drop=DROPPABLE)
    except ValueError as error:
        raise ValueError(f"LoRA needs its frozen weights as a transformers model, and {error}") from error
    del model
    gc.collect()  # FSDP2's cycles would keep the memory
