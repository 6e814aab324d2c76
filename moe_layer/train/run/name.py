"""The default `run.dir`. Settings that would train the same model find the same folder, in every release."""

import hashlib
import itertools
import json
import re
from pathlib import Path

from moe_layer.train.migrations import earlier_identities
from moe_layer.train.settings.command import Command
from moe_layer.train.settings.config import DEFAULTS, Tree, by_key, tree_of

# These say how a run is carried out and watched, and not what it learns, so they never choose another run.
_HOW_TO_RUN = (
    *("checkpoint.", "wandb.", "run.tensorboard", "data.cache_dir", "moe.backend", "optimizer.offload"),
    *("parallel.ep", "parallel.cp", "parallel.dispatch", "parallel.rebalance_every"),
    *("parallel.timeout", "parallel.start_timeout"),
    *("train.micro_batch_size", "train.fallback_micro_batch_size", "train.device", "train.loss"),
    *("train.recompute", "train.spared_layers", "train.activation_checkpointing"),
    *("train.reduce_once", "train.compile", "train.cuda_graphs"),
    *("train.eval_every", "train.samples", "train.sample_tokens", "train.max_skipped_steps", "train.profile_step"),
)
HOW_TO_RUN = frozenset(key for key in DEFAULTS if key in _HOW_TO_RUN or f"{key.split('.')[0]}." in _HOW_TO_RUN)


def folder_of(command: Command) -> Path:
    """`run.dir`, or else runs/MODEL-DIGEST. The digest leaves out what is at its default, so a new key moves no run."""
    config = command.for_a_new_run()
    if config.run.dir is not None:
        return Path(config.run.dir).expanduser()
    if config.run.branch_from is not None:
        return _of_a_branch(command, Path(config.run.branch_from))
    model = _file_name(config.model.name or config.model.architecture or "")
    settings = {key: value for key, value in by_key(config).items() if value != DEFAULTS[key] and key not in HOW_TO_RUN}
    own = Path("runs", f"{model}-{_digest(tree_of(settings))}")
    if own.is_dir() or not (others := {path.name for path in own.parent.glob(f"{model}-*")}):
        return own
    earlier = (f"{model}-{_digest(each)}" for each in earlier_identities(command, HOW_TO_RUN))
    return next((own.with_name(name) for name in earlier if name in others), own)


def unused_beside(folder: Path) -> Path:
    """A name for another run that a message can suggest."""
    names = (Path(f"{folder.absolute() if folder.name in ('', '..') else folder}-{n}") for n in itertools.count(2))
    return next(name for name in names if not name.exists())


def _of_a_branch(command: Command, trunk: Path) -> Path:
    """Whatever is not typed is the trunk's, so a typed value counts even where it is the default."""
    typed = {key: value for key, value in command.typed_values().items() if key not in HOW_TO_RUN}
    presets = {group: preset.name for group, preset in command.presets.items()}
    run = trunk.parents[1] if trunk.parent.name == "checkpoints" else trunk
    digest = _digest(typed | presets | {"run.branch_from": str(trunk)})
    return Path("runs", f"{_file_name(str(run))}-branch-{digest}")


def _file_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "-", Path(name).name) or "run"


def _digest(settings: Tree) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:8]
