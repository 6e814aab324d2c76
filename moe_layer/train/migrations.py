"""All that the trainer knows of earlier releases, so that their runs are found, resumed and exported.

Release 085fb3f wrote checkpoints of format 1, and f6b884c those of format 2.
"""

import copy
import itertools
from collections.abc import Collection, Iterator
from typing import Any

from moe_layer.train.settings.command import Command, setting_of
from moe_layer.train.settings.config import Config, Tree, by_key, changed, tree_of

# The settings of 085fb3f, and those that f6b884c added. A run's default folder was named for their values.
_FIRST_KEYS = {
    "model": "name architecture config pretrained upcycle upcycle_noise",
    "moe": "hidden_size intermediate_size num_experts top_k score score_before_topk renormalize routing_scale pre_mul "
    "num_groups top_groups router_bias selection_bias jitter skip_padding capacity_factor aux_loss_weight "
    "aux_loss_scope z_loss_weight bias_update_rate activation activation_limit expert_bias transposed interleaved "
    "shared_intermediate_size shared_expert_gate init_std backend fp8",
    "lora": "rank alpha dropout modules adapter",
    "engine": "name zero_stage config",
    "parallel": "ep max_rows timeout",
    "train": "steps seq_len global_batch_size micro_batch_size precision device seed activation_checkpointing compile "
    "loss eval_every max_skipped_steps profile_step",
    "optimizer": "lr betas eps weight_decay max_grad_norm schedule warmup_steps schedule_steps decay_fraction "
    "final_lr_fraction",
    "data": "path dataset subset split column document encoding tokenizer chat_template eval_path eval_fraction "
    "eval_sequences cache_dir",
    "checkpoint": "every keep allow_changes",
    "run": "dir",
    "wandb": "mode project entity name group tags",
}
_SECOND_KEYS = {
    "model": "quantize",
    "parallel": "dispatch rebalance_every start_timeout",
    "train": "epochs fallback_micro_batch_size recompute reduce_once cuda_graphs",
    "optimizer": "precision",
    "data": "format overlong pack",
    "checkpoint": "require_room exportable",
}
_FIRST, _SECOND = ([f"{at}.{name}" for at in keys for name in keys[at].split()] for keys in (_FIRST_KEYS, _SECOND_KEYS))
# What both releases had, where today's schema or today's `pretrained` preset has something else.
_OLD_DEFAULTS = {"data.overlong": "split", "parallel.rebalance_every": 0}
_OLD_FINE_TUNING = {"train.epochs": None, "optimizer.warmup_steps": 20}
_BALANCING = ("moe.aux_loss_weight", "moe.aux_loss_scope", "moe.bias_update_rate")  # which no model preset had
_CHOSEN_BY_THE_JOB = ("train.recompute", "train.reduce_once", "train.compile", "train.cuda_graphs", "parallel.dispatch")

_MISREAD_BY_BOTH = (
    "trained on test and validation files or rows and on rows marked as bad, ignored loss masks and system_prompt "
    "columns, and spelt out added special tokens"
)
_MISREAD_BY_THE_FIRST = (
    "could train on tool results and on answers marked not to be learned, and leave out stop tokens, tool calls, "
    "reasoning and system columns"
)


def upgraded_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """With the entries that today's format has."""
    if "asked" in manifest:
        return manifest
    step, fixed, config = manifest["step"], manifest["fixed"], copy.deepcopy(manifest["config"])
    for key, value in _OLD_DEFAULTS.items():
        section, name = key.split(".")
        config[section].setdefault(name, value)
    if config["engine"]["name"] == "deepspeed" and config["engine"]["zero_stage"]:
        config["engine"]["groups_version"] = 1
    # These releases recorded the job's choices as if they had been typed. Only `fixed` tells which of moe.* were.
    asked = copy.deepcopy(config)
    asked["moe"] = {name: fixed.get(f"moe.{name}") for name in _FIRST_KEYS["moe"].split()}
    asked["moe"]["backend"] = config["moe"].get("backend")
    for section, name in (key.split(".") for key in _CHOSEN_BY_THE_JOB):
        asked[section][name] = None
    drawn = manifest.get("drawn", step * fixed["train.global_batch_size"])
    data = {"step": step, "drawn": drawn, "fingerprint": fixed["data"]}
    return manifest | {"config": config, "asked": asked, "presets": {}, "data": data}


def why_tokens_may_differ(format: int) -> str:
    """A sentence for a run whose files have not changed, although their tokens have. Empty for today's format."""
    faults = {1: f"{_MISREAD_BY_BOTH}. It also {_MISREAD_BY_THE_FIRST}", 2: _MISREAD_BY_BOTH}.get(format)
    return f". If the files have not, the release that saved it misread them: it {faults}" if faults else ""


def without_activation_checkpointing(config: Config) -> Config:
    """With `train.recompute` in its place. It stands in every config.yaml that the releases stored."""
    flag, level = config.train.activation_checkpointing, config.train.recompute
    if flag is None:
        return config
    implied = "all" if flag else "none"
    if level not in (None, implied):
        raise ValueError(
            f"train.activation_checkpointing is {str(flag).lower()}, which means that train.recompute is {implied}, "
            f"not {level}: add train.activation_checkpointing=null"
        )
    return changed(config, {"train.activation_checkpointing": None, "train.recompute": implied})


def earlier_identities(command: Command, optional: Collection[str]) -> Iterator[Tree]:
    """The settings whose digests the releases may have named this command's run by.

    They counted the typed keys in `optional` too, which may have been added to the command since.
    """
    typed, today, defaults = {setting_of(key) for key in command.typed}, by_key(command.config), by_key(Config())
    if any(today[key] != defaults[key] for key in typed - {*_FIRST, *_SECOND, *optional}):
        return
    untyped = _OLD_DEFAULTS | (_OLD_FINE_TUNING if _has_preset(command, "model", "pretrained") else {})
    untyped |= {} if "moe" in command.presets else dict.fromkeys(_BALANCING)
    values = {key: today[key] if key in typed else untyped.get(key, today[key]) for key in (*_FIRST, *_SECOND)}
    defaults |= _OLD_DEFAULTS
    added = [key for key in values if key in optional and key in typed]
    for count in range(len(added) + 1):
        for left_out in itertools.combinations(added, count):
            then = values | {key: defaults[key] for key in left_out}
            differing = {key: value for key, value in then.items() if value != defaults[key]}
            yield tree_of(differing)
            if differing.keys() <= {*_FIRST, "train.fallback_micro_batch_size"}:
                yield from map(tree_of, _in_the_first_release(then))


def _in_the_first_release(values: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Where a preset now has a fallback of 1, it set micro_batch_size=1 and, if it built a model, checkpointing."""
    if (fallback := values["train.fallback_micro_batch_size"]) not in (None, 1):
        return
    first = {key: values[key] for key in _FIRST} | {"train.compile": bool(values["train.compile"])}
    if first["train.activation_checkpointing"] is None:
        first["train.activation_checkpointing"] = fallback == 1 and first["model.architecture"] is not None
    for size in (fallback, None) if first["train.micro_batch_size"] is None else (first["train.micro_batch_size"],):
        yield first | {"train.micro_batch_size": size}


def _has_preset(command: Command, group: str, name: str) -> bool:
    return group in command.presets and command.presets[group].name == name
