"""What a run's checkpoint says about the run. `docs/checkpoints.md` describes each entry."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from moe_layer.parallel.checkpoint.manifest import MANIFEST, DamagedCheckpointError
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.train.checkpoint.files import list_checkpoints, step_folder
from moe_layer.train.migrations import upgraded_manifest
from moe_layer.train.settings.config import Config, config_from


@dataclass(frozen=True)
class Manifest:
    """In today's terms, whichever release wrote it."""

    checkpoint: Path
    format: int
    step: int
    ranks: int
    asked: Config  # the run's settings, with those left open that the job chooses
    config: Config  # the same with its choices
    presets: dict[str, str]
    data: dict[str, Any]  # the place in the data, which `Data` reads
    fingerprint: str  # of the data
    base_may_move: bool  # It holds adapters, and a digest that vouches for their base under any name.

    @classmethod
    def read(cls, checkpoint: Path) -> "Manifest":
        """Also checks that the checkpoint is whole, short of reading its tensors."""
        stored = CheckpointReader(checkpoint).manifest
        try:
            entries = upgraded_manifest(stored)
            asked = config_from(entries["asked"])
            return cls(
                checkpoint=checkpoint,
                format=entries["format"],
                step=entries["step"],
                ranks=entries["world_size"],
                asked=asked,
                config=replace(config_from(entries["config"]), moe=asked.moe),  # The stored ones include the model's.
                presets=entries["presets"],
                data=entries["data"],
                fingerprint=entries["fixed"]["data"],
                base_may_move=entries.get("lora", {}).get("base") is not None,
            )
        except (KeyError, TypeError) as error:
            raise DamagedCheckpointError(checkpoint, f"its {MANIFEST} is not a run's ({error!r})") from error


def newest_manifest(run_dir: Path) -> Manifest | None:
    if not (checkpoints := list_checkpoints(run_dir)):
        return None
    with offering_the_one_before(newest := checkpoints[-1]):
        manifest = Manifest.read(newest)
        if step_folder(run_dir, manifest.step) != newest:  # Format 1 has no checksum that would show this.
            raise DamagedCheckpointError(newest, f"its {MANIFEST} is not this step's")
    return manifest


@contextmanager
def offering_the_one_before(newest: Path | None) -> Iterator[None]:
    """Explains a damaged checkpoint. Going back to an older one loses work, so that is left to the user."""
    try:
        yield
    except DamagedCheckpointError as error:
        if newest is None:
            raise
        older = list_checkpoints(newest.parents[1])[:-1]
        fallback = f"resume from {older[-1].name}" if older else "start again"
        raise ValueError(f"{error}. Restore it, or move it away to {fallback}") from error
