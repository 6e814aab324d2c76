"""Where a run folder keeps its checkpoints."""

import re
from pathlib import Path

from moe_layer.parallel.checkpoint.manifest import MANIFEST

_STEP_FOLDER = re.compile(r"step-(\d+)")


def step_folder(run_dir: Path, step: int) -> Path:
    return run_dir / "checkpoints" / f"step-{step:08d}"


def list_checkpoints(run_dir: Path) -> list[Path]:
    """The run's checkpoints, oldest first. One gets its name only when it is whole."""
    matches = ((_STEP_FOLDER.fullmatch(path.name), path) for path in (run_dir / "checkpoints").glob("step-*"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in matches if match)]


def find_checkpoint(path: str | Path) -> Path:
    """`path` itself if it is a checkpoint, else the newest one of the run in that folder."""
    path = Path(path).expanduser()
    if (path / MANIFEST).exists() or (path / ".metadata").exists():
        return path
    if found := list_checkpoints(path.parent if path.name == "checkpoints" and path.is_dir() else path):
        return found[-1]
    raise ValueError(f"{path} is neither a checkpoint nor a run folder that holds one")
