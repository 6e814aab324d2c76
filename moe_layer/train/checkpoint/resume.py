"""What a job must have in common with the checkpoint that it resumes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from moe_layer.train.checkpoint.files import MANIFEST, CheckpointReader, DamagedCheckpointError, list_checkpoints
from moe_layer.train.settings.config import DEFAULTS, Config, flatten

_FIXED: tuple[str, ...] = ("model.", "moe.", "lora.", "optimizer.")
_FIXED += ("engine.name", "train.seq_len", "train.global_batch_size", "train.seed", "train.freeze")
_FREE = ("moe.backend", "optimizer.offload")
_DATA = "data"  # a digest of the tokens, so that files may move but not change
# No checkpoint survives a change of these: they describe the tensors that it holds.
_STRUCTURE: tuple[str, ...] = ("model.", "engine.", "layout.", "optimizer.name", "optimizer.precision", "train.freeze")
_STRUCTURE += ("lora.rank", "lora.alpha", "lora.modules", "lora.adapter")
_OF_THE_WEIGHTS = ("model.", "moe.", "lora.")


def fixed_settings(config: Config, world_size: int, data_fingerprint: str | None) -> dict[str, Any]:
    settings = flatten(asdict(config))
    fixed = {key: value for key, value in settings.items() if key.startswith(_FIXED) and key not in _FREE}
    if config.engine.name == "deepspeed":
        layout = ("parallel.ep", "engine.zero_stage", "train.precision")
        fixed |= {f"layout.{key}": settings[key] for key in layout} | {"layout.ranks": world_size}
    return {key: value for key, value in (fixed | {_DATA: data_fingerprint}).items() if value is not None}


def of_the_weights(fixed: dict[str, Any]) -> dict[str, Any]:
    """Those that matter to a job that only evaluates."""
    return {key: value for key, value in fixed.items() if key.startswith(_OF_THE_WEIGHTS)}


def newest_checkpoint(run_dir: Path) -> Path | None:
    """Checks that it is whole."""
    if not (checkpoints := list_checkpoints(run_dir)):
        return None
    newest = checkpoints[-1]
    with offering_the_one_before(newest):
        manifest = CheckpointReader(newest).manifest
        # All that can be said of a manifest of format 1, which has no checksum.
        if manifest.get("step") != int(newest.name.removeprefix("step-")) or not {"fixed", "config"} <= set(manifest):
            raise DamagedCheckpointError(f"the checkpoint {newest} is damaged: its {MANIFEST} is not this step's")
    return newest


@contextmanager
def offering_the_one_before(newest: Path | None) -> Iterator[None]:
    """Going back to an older checkpoint loses work, so that is left to the user."""
    try:
        yield
    except DamagedCheckpointError as error:
        if newest is None:
            raise
        older = list_checkpoints(newest.parents[1])[:-1]
        fallback = f"resume from {older[-1].name}" if older else "start again"
        raise ValueError(f"{error}. Restore it, or move it away to {fallback}") from error


def sequences_drawn(manifest: dict[str, Any]) -> int:
    """The place in the data. A run of format 1 was where its step and its last batch size put it."""
    return manifest.get("drawn", manifest["step"] * manifest["fixed"]["train.global_batch_size"])


def require_agreement(
    checkpoint: Path, saved: dict[str, Any], given: dict[str, Any], allowed: list[str], format: int
) -> None:
    """Until the data is tokenised `given` has no digest, and the rest is compared without it."""
    keys = [key for key in sorted(saved.keys() | given.keys()) if key != _DATA or _DATA in given]
    # A setting that is newer than the checkpoint was at its default.
    before = {key: saved.get(key, DEFAULTS.get(key) if key in given else None) for key in keys}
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
    if _DATA in differing and format == 1:
        changes += (
            ". If the files have not, the release that saved it misread them: it could train on tool results and on "
            "answers marked not to be learned, and leave out stop tokens, tool calls, reasoning and system columns"
        )
    remedy = f"Choose another run.dir, with model={checkpoint} to start from these weights"
    if any(key.startswith(("layout.", "engine.")) for key in differing):
        remedy = f"DeepSpeed's optimizer state fits only the engine and the layout that saved it. {remedy}"
    elif not any(key.startswith(_STRUCTURE) for key in differing):
        remedy += f", or go on with checkpoint.allow_changes=[{','.join([*allowed, *differing])}]"
    raise ValueError(f"the settings contradict the checkpoint {checkpoint}: {changes}. {remedy}")
