"""The first lines of a job's log, which say what it is about to train."""

from typing import Any

from moe_layer.lora.updates import factor_keys, find_updates
from moe_layer.nn.experts import routed_experts
from moe_layer.parallel import global_state_dict
from moe_layer.train.launch.world import World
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
        f"Engine: {config.engine.name} on {world.size} × {world.device.type}, EP {config.parallel.ep}, "
        f"{config.train.precision}",
    ]
    if updates := find_updates(model):
        trained = sum(shapes[key].numel() for key in factor_keys(updates))
        rank, linears = next(iter(updates.values())).rank, len(updates) - 2 * len(layers)
        lines.append(
            f"LoRA: {trained:,} parameters train, at rank {rank} on the experts and on {linears} other layers. "
            f"The frozen weights are {model.name_or_path}"
        )
        if not config.model.is_trained():
            lines.append("Warning: the frozen weights are random. To adapt a trained model, set model=OWNER/NAME")
    return lines
