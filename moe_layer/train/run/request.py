"""Which run a command means, and the settings that it asks of that run."""

import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from moe_layer.train.checkpoint.files import find_checkpoint
from moe_layer.train.checkpoint.manifest import Manifest, newest_manifest
from moe_layer.train.migrations import without_activation_checkpointing
from moe_layer.train.run.name import HOW_TO_RUN, folder_of, unused_beside
from moe_layer.train.settings.checks import check
from moe_layer.train.settings.command import Command
from moe_layer.train.settings.config import DEFAULTS, Config, by_key, changed, flatten, least_cp_size
from moe_layer.train.settings.values import as_arguments

_FOR_ONE_JOB = ("checkpoint.allow_changes",)
_NOT_FOR_A_BRANCH = ("wandb.name", "train.profile_step")
_MOST_KEYS_SHOWN = 12


@dataclass(frozen=True)
class Start:
    """Where a job writes, and what it goes on from."""

    folder: Path
    saved: Manifest | None = None  # None: step 0
    branches: bool = False  # `saved` is another run's


@dataclass(frozen=True)
class Request:
    """Checked settings, in which those that the job chooses are still open."""

    config: Config
    start: Start
    presets: dict[str, str] = field(default_factory=dict)  # by group
    notes: tuple[str, ...] = ()


def find_start(command: Command, folder: Path | None = None) -> Start:
    """Reads the newest checkpoint in the run's folder, or else the one that it branches from."""
    config, folder = command.config, folder or folder_of(command)
    trunk = config.run.branch_from
    if (saved := newest_manifest(folder)) is not None:
        if trunk is not None and not _is_same_path(trunk, saved.asked.run.branch_from):
            raise ValueError(
                f"{folder} holds a run that is no branch of {trunk}, and a branch needs a folder of its own: add "
                + as_arguments({"run.dir": unused_beside(folder)})
            )
        return Start(folder, saved)
    if trunk is not None:
        try:
            return Start(folder, Manifest.read(find_checkpoint(trunk)), branches=True)
        except ValueError as error:
            raise ValueError(f"run.branch_from: {error}") from error
    return Start(folder)


def request_of(command: Command, start: Start, ranks: int | None) -> Request:
    """Of a run that exists, only what was typed changes. Without `ranks`, there are as few as `parallel` allows."""
    config, saved = command.for_a_new_run(), start.saved
    presets, notes = {group: preset.name for group, preset in command.presets.items()}, []
    if saved is not None:
        forgotten = (*_FOR_ONE_JOB, *(_NOT_FOR_A_BRANCH if start.branches else ()))
        earlier = changed(saved.asked, {key: DEFAULTS[key] for key in forgotten})
        afresh, config = config, command.over(without_activation_checkpointing(earlier), saved.presets)
        refitted = _refitted(config, command, ranks or config.parallel.fewest_ranks)
        config, presets = changed(config, refitted), saved.presets | presets
        kept = {key: value for key, value in _differing(config, afresh).items() if key not in refitted}
        notes += _listed("Kept from the run", kept) + _listed("Changed to suit this job's ranks and batch", refitted)
    config = changed(without_activation_checkpointing(config), {"run.dir": str(start.folder)})
    check(config, ranks or config.parallel.fewest_ranks)
    naming = [key for key in config.checkpoint.allow_changes if key != "data" and key not in HOW_TO_RUN]
    if naming and saved is None and command.config.run.dir is None:
        raise ValueError(
            f"checkpoint.allow_changes is for going on with a run, but another {naming[0]} also names another folder, "
            f"{start.folder}. Name the run that you mean with run.dir"
        )
    return Request(config, start, presets, tuple(notes))


def _refitted(config: Config, command: Command, ranks: int) -> dict[str, Any]:
    """The nearest values for those of the run's layout that were not typed and cannot stay."""
    parallel, train = config.parallel, config.train
    cp = math.gcd(least_cp_size(config, ranks), ranks)
    values: dict[str, Any] = {"parallel.ep": math.gcd(parallel.ep, ranks), "parallel.cp": parallel.cp and cp}
    if (parallel.ep if "parallel.ep" in command.typed else values["parallel.ep"]) == 1:
        values |= {key: None for key in ("parallel.rebalance_every", "parallel.max_rows") if by_key(config)[key]}
    if train.micro_batch_size is not None:
        share = train.global_batch_size * cp // ranks
        values["train.micro_batch_size"] = math.gcd(train.micro_batch_size, share)
    return _differing(changed(config, {key: values[key] for key in values if key not in command.typed}), config)


def _differing(config: Config, other: Config) -> dict[str, Any]:
    theirs = flatten(asdict(other))
    return {key: value for key, value in flatten(asdict(config)).items() if value != theirs.get(key)}


def _listed(title: str, values: dict[str, Any]) -> list[str]:
    """The model's settings are left out, since the log's first line describes the model."""
    listed = [(key, value) for key, value in values.items() if not key.startswith(("model.", "run."))]
    more = f" and {len(listed) - _MOST_KEYS_SHOWN} more, as in config.yaml" if len(listed) > _MOST_KEYS_SHOWN else ""
    return [f"{title}: {as_arguments(dict(listed[:_MOST_KEYS_SHOWN]))}{more}"] if listed else []


def _is_same_path(first: str, second: str | None) -> bool:
    return second is not None and Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
