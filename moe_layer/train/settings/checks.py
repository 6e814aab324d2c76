"""What can be refused from the settings alone, before a model or a file is opened."""

import difflib
from collections.abc import Collection
from dataclasses import asdict, fields

from moe_layer.core.checks import require, require_int
from moe_layer.core.constraints import check_fields
from moe_layer.lora.adding import check_settings
from moe_layer.train.monitor.config import require_tensorboard
from moe_layer.train.settings.config import DEFAULTS, Config, flatten, least_cp_size

_ALIKE = 0.65  # by difflib's measure, from which a name is worth suggesting
# Words that other trainers have, for which the nearest spelling among ours means something else.
_OTHERS_WORDS = dict.fromkeys(("data.weight", "data.weights"), "data.mix.NAME.weight")


def no_such_setting(key: str, known: Collection[str] = DEFAULTS) -> str:
    meant = _OTHERS_WORDS.get(key) or _nearest(key, known)
    return f"there is no setting {key}; " + (f"did you mean {meant}?" if meant else "--cfg job lists them")


def _nearest(key: str, known: Collection[str]) -> str | None:
    """Sections and names are compared apart, since a shared section would make any two of its keys look alike."""

    def likeness(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first, second).ratio()

    def score(candidate: str) -> tuple[float, float]:
        name, theirs = key.rpartition(".")[2], candidate.rpartition(".")[2]
        return max(likeness(name, theirs), _ALIKE * (name in theirs.split("_"))), likeness(key, candidate)

    if "." not in key and (section := difflib.get_close_matches(key, [each.name for each in fields(Config)], 1, 0.8)):
        return section[0]
    best = max(known, key=score)
    return best if score(best)[0] >= _ALIKE else None


def check(config: Config, world_size: int) -> None:
    for section in fields(config):
        check_fields(getattr(config, section.name), prefix=f"{section.name}.")
    for name in ("hidden_size", "intermediate_size", "num_experts", "top_k"):  # which shape the transformers config
        if (size := getattr(config.moe, name)) is not None:
            require_int(f"moe.{name}", size, 1)
    changeable = {*DEFAULTS, *flatten(asdict(config)), "data"}
    if unknown := [key for key in config.checkpoint.allow_changes if key not in changeable]:
        raise ValueError(f"checkpoint.allow_changes: {no_such_setting(unknown[0], changeable)}")

    train, model, ep, cp = config.train, config.model, config.parallel.ep, least_cp_size(config, world_size)
    require(world_size % ep == 0, "parallel.ep", f"a divisor of the number of ranks ({world_size})", ep)
    require(world_size % cp == 0, "parallel.cp", f"a divisor of the number of ranks ({world_size})", cp)
    readers, name = world_size // cp, "ranks" if cp == 1 else "ranks / parallel.cp"
    unit = readers * (train.micro_batch_size or 1)
    expected = f"a multiple of {name} × train.micro_batch_size ({readers} × {train.micro_batch_size or 1})"
    require(train.global_batch_size % unit == 0, "train.global_batch_size", expected, train.global_batch_size)
    if config.parallel.max_rows is not None and ep == 1:
        raise ValueError("parallel.max_rows bounds the rows that travel, so it needs parallel.ep above 1")
    if config.parallel.max_rows is not None and config.parallel.dispatch == "fixed":
        raise ValueError(
            "fixed dispatch has room for every token, so for parallel.max_rows add parallel.dispatch=counted"
        )
    if config.parallel.rebalance_every and ep == 1:
        raise ValueError("parallel.rebalance_every moves experts between ranks, so it needs parallel.ep above 1")
    if (model.name is None) == (model.architecture is None):
        raise ValueError(
            "set exactly one of model.name and model.architecture; model=NAME picks a hub name or a folder"
        )
    if model.upcycle and (config.moe.num_experts is None or config.moe.top_k is None):
        raise ValueError("model.upcycle=true needs moe.num_experts and moe.top_k")
    if model.upcycle_noise and not model.upcycle:
        raise ValueError("model.upcycle_noise is for upcycling: add model.upcycle=true")
    _check_engine(config)
    lora = config.lora
    check_settings(1 if lora.rank is None else lora.rank, lora.alpha, lora.dropout, lora.modules, prefix="lora.")
    config.optimizer.check()
    config.data.check()
    config.wandb.check()
    if train.samples and train.steps and not train.eval_every:
        raise ValueError("train.samples are drawn at each evaluation, and there is none: add train.eval_every=100")
    if config.train.spared_layers and config.train.recompute is None:
        raise ValueError("train.spared_layers counts exceptions to train.recompute: set both, or neither")
    if config.run.tensorboard:
        require_tensorboard()


def _check_engine(config: Config) -> None:
    engine, optimizer = config.engine, config.optimizer
    if engine.name == "fsdp":
        if engine.zero_stage is not None or engine.config:
            raise ValueError("engine.zero_stage and engine.config are DeepSpeed's: add engine=deepspeed")
        return
    require_int("engine.zero_stage", engine.zero_stage, 0)
    only_with_fsdp = {
        f"parallel.cp={config.parallel.cp}": config.parallel.cp_size > 1,
        "train.reduce_once=true": config.train.reduce_once,
        f"optimizer.name={optimizer.name}": optimizer.name != "adamw",
        "optimizer.precision=lean": optimizer.precision == "lean",
        "optimizer.offload=true": optimizer.offload,
    }
    if setting := next((setting for setting, is_set in only_with_fsdp.items() if is_set), None):
        raise ValueError(f"engine must be fsdp for {setting}: add engine=fsdp engine.zero_stage=null")
