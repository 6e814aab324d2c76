"""What a job must have in common with the checkpoint that it resumes."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from moe_layer.train.checkpoint_files import CheckpointReader, list_checkpoints
from moe_layer.train.config import Config, flatten

_FIXED: tuple[str, ...] = ("model.", "moe.", "lora.", "optimizer.")
_FIXED += ("engine.name", "train.seq_len", "train.global_batch_size", "train.seed")
_FREE = ("moe.backend",)
_DATA = "data"  # a digest of the tokens, so that files may move but not change
# No checkpoint survives a change of these: they describe the tensors that it holds.
_STRUCTURE = ("model.", "engine.", "layout.", "lora.rank", "lora.alpha", "lora.modules", "lora.adapter")


def fixed_settings(config: Config, world_size: int, data_fingerprint: str | None) -> dict[str, Any]:
    settings = flatten(asdict(config))
    fixed = {key: value for key, value in settings.items() if key.startswith(_FIXED) and key not in _FREE}
    if config.engine.name == "deepspeed":
        layout = ("parallel.ep", "engine.zero_stage", "train.precision")
        fixed |= {f"layout.{key}": settings[key] for key in layout} | {"layout.ranks": world_size}
    return {key: value for key, value in (fixed | {_DATA: data_fingerprint}).items() if value is not None}


def newest_checkpoint(run_dir: Path) -> Path | None:
    """Checks that it is whole. Going back to an older one loses work, so that is left to the user."""
    if not (checkpoints := list_checkpoints(run_dir)):
        return None
    try:
        CheckpointReader(checkpoints[-1])
    except ValueError as error:
        fallback = f"resume from {checkpoints[-2].name}" if len(checkpoints) > 1 else "start again"
        raise ValueError(f"{error}. Restore it, or move it away to {fallback}") from error
    return checkpoints[-1]


def require_agreement(checkpoint: Path, saved: dict[str, Any], given: dict[str, Any], allowed: list[str]) -> None:
    """Until the data is tokenised `given` has no digest, and the rest is compared without it."""
    defaults = flatten(asdict(Config()))
    keys = [key for key in sorted(saved.keys() | given.keys()) if key != _DATA or _DATA in given]
    # A setting that is newer than the checkpoint was at its default.
    before = {key: saved.get(key, defaults.get(key) if key in given else None) for key in keys}
    differing = [key for key in keys if before[key] != given.get(key)]
    if "engine.name" in differing:
        differing = [key for key in differing if not key.startswith("layout.")]
    differing = [key for key in differing if key not in allowed or key.startswith(_STRUCTURE)]
    if not differing:
        return

    changes = "; ".join(
        "the tokens of data.* have changed"
        if key == _DATA
        else f"{key.removeprefix('layout.')} was {before[key]} and is {given.get(key)}"
        for key in differing
    )
    remedy = f"Choose another run.dir, with model={checkpoint} to start from these weights"
    if any(key.startswith(("layout.", "engine.")) for key in differing):
        remedy = f"DeepSpeed's optimizer state fits only the engine and the layout that saved it. {remedy}"
    elif not any(key.startswith(_STRUCTURE) for key in differing):
        remedy += f", or go on with checkpoint.allow_changes=[{','.join([*allowed, *differing])}]"
    raise ValueError(f"the settings contradict the checkpoint {checkpoint}: {changes}. {remedy}")
