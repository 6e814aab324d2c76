"""The first lines of a job's log, which say what it is about to train."""

from typing import Any

from moe_layer.hf.weights.origin import origin_of
from moe_layer.lora.updates import factor_keys, find_updates
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel import global_state_dict
from moe_layer.train.launch.world import World
from moe_layer.train.models.lora import experts_scheme
from moe_layer.train.settings.config import Config


def describe(model: Any, config: Config, world: World) -> list[str]:
    shapes = global_state_dict(model)
    size = sum(shapes[name].numel() for name, _ in model.named_parameters())
    layers = [experts.config for _, experts in routed_experts(model)]
    moe = layers[0]
    ways = {"a load loss": moe.aux_loss_weight, "a selection bias": moe.bias_update_rate}
    balancing = " and ".join(way for way, on in ways.items() if on) or "nothing (see moe=load_loss, moe=loss_free)"
    lines = [
        f"Model: {model.config.architectures[0]}, {size:,} parameters, {len(layers)} MoE layers that choose "
        f"{moe.top_k} of {moe.num_experts} experts, balanced by {balancing}",
        f"Engine: {config.engine.name} on {world.size} × {world.device.type}, {describe_layout(config)}, "
        f"{config.train.precision}",
    ]
    if updates := find_updates(model):
        trained = sum(shapes[key].numel() for key in factor_keys(updates))
        rank, stacks = next(iter(updates.values())).rank, sum(".lora.up_a" in update.a for update in updates.values())
        where = (
            f"the experts and on {len(updates) - 2 * stacks} other layers"
            if stacks
            else f"{len(updates)} layers, and not on the experts"
        )
        lines.append(
            f"LoRA: {trained:,} parameters train, at rank {rank} on {where}. "
            f"The frozen weights are {model.name_or_path}"
        )
        if not config.model.is_trained():
            lines.append("Warning: the frozen weights are random. To adapt a trained model, set model=OWNER/NAME")
    elif (origin := origin_of(model)) is not None and (scheme := experts_scheme(str(origin))) is not None:
        lines.append(
            f"{origin.name} is quantised ({scheme.format}), and was widened as it loaded, so that all weights train"
        )
    return lines + _beyond_positions(model.config.get_text_config(), config.train.seq_len)


def describe_layout(config: Config) -> str:
    parallel = config.parallel
    return f"EP {parallel.ep}" if parallel.cp_size == 1 else f"EP {parallel.ep}, CP {parallel.cp}"


def _beyond_positions(config: Any, seq_len: int) -> list[str]:
    if (positions := getattr(config, "max_position_embeddings", None)) is None or seq_len <= positions:
        return []
    return [
        f"Warning: train.seq_len={seq_len} is beyond the model's {positions:,} positions, and its export will "
        f"name those. To lengthen it, set model.config.max_position_embeddings={seq_len} and "
        "model.config.rope_parameters"
    ]
