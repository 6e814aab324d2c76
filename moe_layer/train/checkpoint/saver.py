"""Saves checkpoints in the background, and deletes old ones. A checkpoint gets its name only when it is whole."""

import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor

from moe_layer.parallel.checkpoint.manifest import FORMAT, SHARD_SUFFIX, read_manifest
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.parallel.checkpoint.writer import CheckpointWriter, first_failure, sync, write_manifest
from moe_layer.train.checkpoint.files import list_checkpoints, step_folder
from moe_layer.train.errors import JobError
from moe_layer.train.launch.world import World
from moe_layer.train.settings.config import CheckpointConfig

_SCRATCH = ".unfinished-"  # starts the name of a folder that is being written or deleted


class Saver:
    """Makes one save at a time. Training waits only while the tensors are copied to the host.

    Args:
        tensors: gives the live tensors, by their keys in the checkpoint.
        manifest: gives the entries of a step's manifest.
        write_files: writes the other files, such as the model's config, into a folder. Only rank 0 calls it.
    """

    def __init__(
        self,
        run_dir: Path,
        settings: CheckpointConfig,
        last_step: int,
        world: World,
        *,
        tensors: Callable[[], dict[str, Tensor]],
        manifest: Callable[[int], dict[str, Any]],
        write_files: Callable[[Path], None],
    ) -> None:
        self._run_dir, self._settings, self._last_step = run_dir, settings, last_step
        self._tensors, self._manifest, self._write_files = tensors, manifest, write_files
        self._group = world.new_cpu_group()  # Its collectives run beside training's.
        # This is unique to the job, so that a rank left over from a killed one cannot write into our folders.
        self._job = world.ask_first_rank(lambda: uuid.uuid4().hex[:8])
        world.ask_first_rank(self._clear_scratch)
        self._thread: ThreadPoolExecutor | None = None
        self._pending: Future | None = None
        self._suspect: Path | None = None

    def is_due(self, step: int) -> bool:
        return self._settings.is_due(step, self._last_step)

    def save(self, step: int, *, suspect: bool = False) -> None:
        """`suspect` weights gave a gradient that was not finite. Their checkpoint pushes no good one out."""
        self.wait()
        # dcp.async_save copies whole storages, and fails on DTensors that are views of ZeRO's flat buffers.
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in self._tensors().items()}
        folder = self._scratch(step_folder(self._run_dir, step))
        manifest = {"format": FORMAT, "step": step, "stamp": f"{self._job}-{step}"}
        manifest |= {"milestone": self._settings.is_milestone(step), **self._manifest(step)}
        writer = CheckpointWriter(folder, f"{self._job}-{step}", lambda: self._publish(folder, manifest, suspect))
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending = self._thread.submit(dcp.save, copies, storage_writer=writer, process_group=self._group)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.shutdown()  # Until it has ended, the thread holds the model and the tensors' copies.
        pending, self._pending = self._pending, None
        try:
            if pending is not None:
                pending.result()
        except dcp.CheckpointException as error:
            self._clear_scratch()  # It may be what fills the disk.
            cause = first_failure(error)
            raise JobError(f"cannot save in {self._run_dir}; earlier checkpoints are intact: {cause}") from error

    def _publish(self, folder: Path, manifest: dict[str, Any], suspect: bool) -> None:
        """Runs on rank 0, when every rank's shards are on disk."""
        self._write_files(folder)
        write_manifest(folder, manifest)
        try:
            CheckpointReader(folder)
        except ValueError as error:
            raise ValueError(f"{error}. Is run.dir on a file system that all nodes share?") from error
        published = folder.rename(step_folder(self._run_dir, manifest["step"]))
        sync(folder.parent)

        if suspect:
            outdated = [self._suspect] if self._suspect else []
        else:
            outdated = list_checkpoints(self._run_dir)[: -self._settings.keep]
        self._suspect = published if suspect else None
        for old in outdated:
            if not is_kept_for_good(old, self._settings):
                self._delete(old, ours={path.name for path in published.iterdir()})

    def _delete(self, folder: Path, ours: set[str]) -> None:
        """What someone else put into the checkpoint, such as an export or its scores, moves next door."""
        if theirs := [path for path in folder.iterdir() if path.name not in ours and path.suffix != SHARD_SUFFIX]:
            shelter = folder.with_name(f"kept-from-{folder.name}-{self._job}")
            shelter.mkdir()
            for path in theirs:
                path.rename(shelter / path.name)
        shutil.rmtree(folder.rename(self._scratch(folder)), ignore_errors=True)

    def _scratch(self, folder: Path) -> Path:
        return folder.with_name(f"{_SCRATCH}{self._job}-{folder.name}")

    def _clear_scratch(self) -> None:
        for folder in (self._run_dir / "checkpoints").glob(f"{_SCRATCH}*-step-*"):
            shutil.rmtree(folder, ignore_errors=True)


def is_kept_for_good(checkpoint: Path, settings: CheckpointConfig) -> bool:
    """A milestone, by these settings or by those that saved it; a link; or a folder that cannot be told to be ours."""
    try:
        manifest = read_manifest(checkpoint)
    except ValueError:
        return True
    return checkpoint.is_symlink() or manifest.get("milestone", False) or settings.is_milestone(manifest["step"])
