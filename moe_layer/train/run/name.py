"""The default `run.dir`: the same settings find the same folder in every release, and other settings do not."""

import hashlib
import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moe_layer.train.settings.config import Config

Settings = dict[str, dict[str, Any]]  # by section and key

# The first release took the digest of all its settings, so finding its runs takes the list of them. It never changes.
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


def folder_of(config: Config) -> Path:
    """`run.dir`, or else runs/MODEL-DIGEST. The digest leaves out what is at its default, so a new key moves no run."""
    if config.run.dir is not None:
        return Path(config.run.dir).expanduser()
    model = re.sub(r"[^\w.-]+", "-", Path(config.model.name or config.model.architecture or "").name) or "run"
    folders = [Path("runs", f"{model}-{_digest(each)}") for each in (_changed(config), *_as_first_released(config))]
    return next((folder for folder in folders if folder.is_dir()), folders[0])


def _digest(settings: Settings) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]


def _changed(config: Config) -> Settings:
    defaults = asdict(Config())
    return {
        section: changed
        for section, values in asdict(config).items()
        if (changed := {key: value for key, value in values.items() if value != defaults[section][key]})
    }


def _as_first_released(config: Config) -> list[Settings]:
    """What the first release may have made of the same command: nothing, if the command sets a newer key."""
    given = {f"{section}.{key}" for section, values in _changed(config).items() for key in values}
    known = {f"{section}.{key}" for section, keys in _FIRST_KEYS.items() for key in keys.split()}
    fallback = config.train.fallback_micro_batch_size
    if given - known - {"train.fallback_micro_batch_size"} or fallback not in (None, 1):
        return []
    now = asdict(config)
    settings = {section: {key: now[section][key] for key in keys.split()} for section, keys in _FIRST_KEYS.items()}
    train = settings["train"]
    # Where a preset now has a fallback of 1, it set micro_batch_size=1, and, if it built a model, checkpointing.
    train["compile"] = bool(train["compile"])
    if train["activation_checkpointing"] is None:
        train["activation_checkpointing"] = fallback == 1 and config.model.architecture is not None
    sizes = (fallback, None) if train["micro_batch_size"] is None else (train["micro_batch_size"],)
    return [settings | {"train": train | {"micro_batch_size": size}} for size in sizes]
