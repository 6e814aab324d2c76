"""What trains in a job, and the optimizer that its settings describe."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.lora.updates import find_updates
from moe_layer.nn.layer import moe_layers
from moe_layer.optim import AdamW, Muon, freeze
from moe_layer.optim.groups import parameter_groups
from moe_layer.optim.optimizer import RuleOptimizer
from moe_layer.parallel.ranks import from_every_rank, rank
from moe_layer.parallel.startup.devices import host_name
from moe_layer.train.launch.host_memory import free_host_memory
from moe_layer.train.settings.config import Config

_GIB = 2**30


def build_optimizer(model: nn.Module, config: Config) -> RuleOptimizer:
    """Freezes what `train.freeze` names."""
    settings = config.optimizer
    trained_groups(model, config)  # whose errors name the job's settings
    options: dict[str, Any] = {name: getattr(settings, name) for name in ("lr", "max_grad_norm", "precision", "eps")}
    options |= {"betas": tuple(settings.betas), "weight_decay": settings.weight_decay, "groups": settings.groups}
    if settings.name == "muon":
        return Muon(model, offload=bool(settings.offload), orthogonalize_in=config.train.precision, **options)
    return AdamW(model, offload=bool(settings.offload), **options)


def trained_groups(model: nn.Module, config: Config) -> list[dict]:
    """Freezes what `train.freeze` names, and sorts the rest into groups. Call it once."""
    settings = config.optimizer
    if config.train.freeze:
        if find_updates(model):
            raise ValueError("train.freeze is for jobs without adapters: with LoRA, only what lora.* adapts trains")
        freeze(model, config.train.freeze, setting="train.freeze")
    groups = parameter_groups(model, settings.weight_decay, settings.groups, setting="optimizer.groups")
    if settings.lr == 0 and any(group.get("lr") for group in groups):
        raise ValueError("optimizer.groups follow the schedule of optimizer.lr, which is 0: use train.freeze instead")
    if settings.name != "muon" and any(group["rule"] != "adamw" for group in groups):
        raise ValueError("a rule other than adamw in optimizer.groups needs optimizer.name=muon")
    return groups if config.engine.groups_version > 1 else _groups_of_version_1(model, settings.weight_decay)


def set_lr(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """`lr` is the schedule's. A group with a rate of its own keeps its ratio to `optimizer.lr`."""
    peak = optimizer.defaults["lr"]
    for group in optimizer.param_groups:
        own_peak = group.setdefault("initial_lr", group["lr"])
        group["lr"] = lr if own_peak == peak else lr * own_peak / peak


def _groups_of_version_1(model: nn.Module, weight_decay: float) -> list[dict]:
    """ZeRO stores each group as one flat tensor, so a run resumes only with the groups that it began with."""
    exempt: set[Tensor] = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    exempt |= {layer.router.weight for _, layer in moe_layers(model)}
    groups: dict[bool, dict] = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            decays = parameter.ndim > 1 and parameter not in exempt and not name.endswith("bias")
            new = {"name": f"group_{len(groups)}", "params": [], "weight_decay": weight_decay * decays}
            groups.setdefault(decays, new)["params"].append(parameter)
    return list(groups.values())


def require_host_memory(needed: int) -> None:
    """Pinned memory cannot be swapped out, so a node that runs short would have its ranks killed without a word."""
    ranks = set(from_every_rank((rank(), host_name(), needed, free_host_memory())))
    needs: Counter[str] = Counter()
    for _, host, size, _ in ranks:
        needs[host] += size
    for _, host, _, free in sorted(ranks):
        if needs[host] > free:
            raise ValueError(
                f"optimizer.offload needs {needs[host] / _GIB:,.1f} GiB of host memory on {host}, which has "
                f"{free / _GIB:,.1f} GiB free: set optimizer.precision=lean, or use more nodes"
            )
