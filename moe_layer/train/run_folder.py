"""`run.dir`: its name, its lock, and the record of what ran in it."""

import json
import platform
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from omegaconf import OmegaConf

import moe_layer
from moe_layer.train.config import Config
from moe_layer.train.world import World

_PACKAGES = "torch triton transformers tokenizers peft hydra-core deepspeed wandb datasets numpy"
_LOCK_WAIT_SECONDS = 1  # for a job that is on its way out


@contextmanager
def locked(folder: Path, world: World) -> Iterator[None]:
    """Rank 0 holds the lock. The system releases it however the process ends, so none is ever stale."""
    lock = FileLock(folder / ".lock")

    def acquire() -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=_LOCK_WAIT_SECONDS)
        except Timeout:
            raise ValueError(f"run.dir {folder} is in use by another job: stop it, or choose another") from None
        except OSError as error:
            raise ValueError(f"cannot write into run.dir {folder}: {error}") from error

    world.ask_first_rank(acquire)
    try:
        yield
    finally:
        lock.release()


def record(folder: Path, config: Config, world: World, *, resuming: bool) -> None:
    """Writes config.yaml and versions.json."""
    settings = OmegaConf.to_yaml(_escaped(asdict(config)))
    config_file, metrics = folder / "config.yaml", folder / "metrics.jsonl"
    # With no checkpoint to contradict, other settings start again. What the earlier job measured stays.
    if not resuming and metrics.exists() and config_file.exists() and config_file.read_text("utf-8") != settings:
        for file in (metrics, config_file):
            file.rename(file.with_stem(f"{file.stem}.before-{time.time_ns()}"))
    config_file.write_text(settings, encoding="utf-8")

    versions: dict[str, Any] = {"moe_layer": moe_layer.__version__, "python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    device = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else "cpu"
    versions |= {"cuda": torch.version.cuda, "device": device, "ranks": world.size}
    (folder / "versions.json").write_text(json.dumps(versions, indent=2) + "\n", encoding="utf-8")


def _escaped(value: Any) -> Any:
    """So that a "${" in a file name is not read back as an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_escaped(each) for each in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
