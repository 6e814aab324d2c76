"""The settings that change a job's speed and memory, and not its results."""

import copy
from typing import Any

import torch
import torch.distributed as dist

from moe_layer.train.launch.world import World
from moe_layer.train.models.source import Source
from moe_layer.train.planning import Plan, plan_job
from moe_layer.train.settings.config import Config

_PLANNED = ("micro_batch_size", "recompute", "reduce_once")


def choose_speed_settings(
    config: Config, source: Source, world: World, saved: dict[str, Any], gpu_bytes: int | None = None
) -> list[str]:
    """Fills in those that the user left open, and returns lines that say what was chosen.

    `saved` is the manifest of the checkpoint that the job resumes. Its choices are kept while they fit.
    """
    train, parallel, on_gpu = config.train, config.parallel, world.device.type == "cuda"
    train.compile = on_gpu if train.compile is None else train.compile
    train.cuda_graphs = on_gpu if train.cuda_graphs is None else train.cuda_graphs
    if dist.get_backend() == "gloo" or not on_gpu:  # the host waits for every exchange anyway
        parallel.dispatch = parallel.dispatch or "counted"
    if not on_gpu:
        fallback = train.fallback_micro_batch_size or train.global_batch_size // world.size
        _fill(config, {"micro_batch_size": fallback, "recompute": "none", "reduce_once": False})
        return []

    size = gpu_bytes or torch.cuda.get_device_properties(world.device).total_memory
    plan = world.ask_first_rank(lambda: _plan(config, source, world.size, size, saved))
    if plan.cannot_fit:
        raise ValueError(plan.advice())
    _fill(config, dict(zip(_PLANNED, (plan.micro_batch_size, plan.recompute, plan.reduces_once), strict=True)))
    parallel.dispatch = parallel.dispatch or plan.dispatch
    return plan.lines()


def _plan(config: Config, source: Source, ranks: int, gpu_bytes: int, saved: dict[str, Any]) -> Plan:
    if (saved.get("world_size"), saved.get("ep")) == (ranks, config.parallel.ep):
        earlier, as_before = saved["config"]["train"], copy.deepcopy(config)
        if earlier["global_batch_size"] == config.train.global_batch_size:
            _fill(as_before, {key: earlier.get(key) for key in _PLANNED})
            if (plan := plan_job(as_before, source, ranks, gpu_bytes)).fits:
                return plan
    return plan_job(config, source, ranks, gpu_bytes)


def _fill(config: Config, values: dict[str, Any]) -> None:
    for key, value in values.items():
        if getattr(config.train, key) is None:
            setattr(config.train, key, value)
