"""The record in `run.dir` of what ran there, which is written over nobody's files."""

import json
import platform
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

import moe_layer
from moe_layer.core.files import written_atomically
from moe_layer.parallel.checkpoint.manifest import MANIFEST
from moe_layer.train.checkpoint.files import list_checkpoints
from moe_layer.train.launch.world import World
from moe_layer.train.models.lora_base import OWN_BASE
from moe_layer.train.run.name import unused_beside
from moe_layer.train.settings.config import Config
from moe_layer.train.settings.values import as_arguments

_PACKAGES = "torch triton transformers tokenizers peft hydra-core deepspeed wandb datasets numpy"
_CONFIG, _METRICS = "config.yaml", "metrics.jsonl"
_VERSIONS = "versions.json"  # which also marks the folder as a run's
_OTHER_OUTPUTS = (
    _CONFIG,
    _METRICS,
    "metrics.superseded.jsonl",
    "trace-step-*.json",
    "wandb-id.txt",
    "samples.jsonl",
    OWN_BASE,
)


def claim(folder: Path, world: World) -> None:
    """Marks the folder as a run's."""
    if not _is_marked(folder):
        require_ours(folder)
        _write_versions(folder, world)


def require_ours(folder: Path) -> None:
    """Raises if the names that a job writes to are someone else's files."""
    if _is_marked(folder):
        return
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"run.dir {folder} is not a folder")
    resumable = any((checkpoint / MANIFEST).exists() for checkpoint in list_checkpoints(folder))
    for pattern in (_VERSIONS,) if resumable else (_VERSIONS, *_OTHER_OUTPUTS):
        if theirs := next((path for path in folder.glob(pattern) if path.is_dir() or path.stat().st_size), None):
            raise ValueError(
                f"the job would write over {theirs}, which no job of moe_layer wrote. Move it, or add "
                + as_arguments({"run.dir": unused_beside(folder)})
            )


def record(folder: Path, config: Config, world: World, *, resuming: bool) -> None:
    """Writes config.yaml and versions.json. An earlier config that differs, as one that was edited does, stays."""
    settings = OmegaConf.to_yaml(_escaped(asdict(config))).encode()
    if (folder / _CONFIG).exists() and (folder / _CONFIG).read_bytes() != settings:
        now = time.time_ns()
        # With no checkpoint to contradict, other settings start again. What the earlier job measured stays too.
        for file in [folder / _CONFIG] if resuming else [folder / _CONFIG, folder / _METRICS]:
            with suppress(FileNotFoundError):
                file.rename(file.with_stem(f"{file.stem}.before-{now}"))
    with written_atomically(folder / _CONFIG) as draft:
        draft.write_bytes(settings)
    _write_versions(folder, world)


def _is_marked(folder: Path) -> bool:
    try:
        return "moe_layer" in json.loads((folder / _VERSIONS).read_bytes()).keys()  # noqa: SIM118
    except (OSError, ValueError, AttributeError):
        return False


def _write_versions(folder: Path, world: World) -> None:
    versions: dict[str, Any] = {"moe_layer": moe_layer.__version__, "python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu"
    versions |= {"cuda": torch.version.cuda, "device": device, "ranks": world.size}
    with written_atomically(folder / _VERSIONS) as draft:
        draft.write_text(json.dumps(versions, indent=2) + "\n", encoding="utf-8")


def _escaped(value: Any) -> Any:
    """So that a "${" in a file name is not read back as an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
