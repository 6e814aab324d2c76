"""Saves an engine's state in the background, and loads it. A checkpoint gets its name only when it is whole."""

import json
import os
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from moe_layer.lora.updates import find_updates
from moe_layer.parallel import global_state_dict
from moe_layer.train.checkpoint.files import (
    FORMAT,
    MANIFEST,
    SHARD_SUFFIX,
    WEIGHTS,
    CheckpointReader,
    DamagedCheckpointError,
    list_checkpoints,
    step_folder,
    write_checksums,
)
from moe_layer.train.engines.engine import Engine
from moe_layer.train.errors import JobError, system_error_behind
from moe_layer.train.launch.world import World

OWN_STATE = "optimizer.rank_"  # starts the key of a tensor that one rank alone has
_OPTIMIZER = "optimizer."
_SCRATCH = ".unfinished-"  # a folder that is being written or deleted
_BALANCE_STATE = ("selection_bias", "global_load")  # comes and goes with moe.*, and starts at zero


class Saver:
    """One save at a time. Training waits only while the state is copied to the host."""

    def __init__(
        self,
        run_dir: Path,
        engine: Engine,
        world: World,
        *,
        keep: int,
        manifest: Callable[[int], dict[str, Any]],  # of a step
        tokenizer: Any,
        more_state: Callable[[], dict[str, Tensor]] = dict,  # which a resumed job can do without
    ) -> None:
        self._run_dir, self._engine, self._keep = run_dir, engine, keep
        self._manifest, self._tokenizer, self._more_state = manifest, tokenizer, more_state
        self._group = world.new_cpu_group()  # its collectives run beside training's
        # Unique to the job, so that a rank left over from a killed one cannot write into our folders.
        self._job = world.ask_first_rank(lambda: uuid.uuid4().hex[:8])
        world.ask_first_rank(self._clear_scratch)
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._pending: Future | None = None
        self._suspect: Path | None = None
        torch.serialization.set_crc32_options(True)  # the default, which the reader relies on

    def save(self, step: int, *, suspect: bool = False) -> None:
        """`suspect` weights gave a gradient that was not finite. Their checkpoint pushes no good one out."""
        self.wait()
        # Not dcp.async_save, which copies whole storages and fails on DTensors that are views of ZeRO's flat buffers.
        state = self._more_state() | state_of(self._engine)
        copies = {key: tensor.detach().to("cpu", copy=True) for key, tensor in state.items()}
        folder = self._scratch(step_folder(self._run_dir, step))
        manifest = {"format": FORMAT, "step": step, "stamp": f"{self._job}-{step}", **self._manifest(step)}
        writer = _Writer(folder, manifest["stamp"], lambda: self._publish(folder, manifest, suspect))
        self._pending = self._thread.submit(dcp.save, copies, storage_writer=writer, process_group=self._group)

    def check(self) -> None:
        """Raises if the save in the background has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        try:
            if pending is not None:
                pending.result()
        except dcp.CheckpointException as error:
            self._clear_scratch()  # it may be what fills the disk
            raise JobError(
                f"cannot save in {self._run_dir}; earlier checkpoints are intact: {_cause(error)}"
            ) from error

    def _publish(self, folder: Path, manifest: dict[str, Any], suspect: bool) -> None:
        """Runs on rank 0, when every rank's shards are on disk."""
        model = self._engine.model
        model.config.save_pretrained(folder)
        if getattr(model, "generation_config", None) is not None:
            model.generation_config.to_json_file(folder / "generation_config.json")
        self._tokenizer.save_pretrained(folder)
        (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n", encoding="utf-8")
        write_checksums(folder)
        try:
            CheckpointReader(folder)
        except ValueError as error:
            raise ValueError(f"{error}. Is run.dir on a file system that all nodes share?") from error
        for path in (*folder.rglob("*"), folder):
            _sync(path)
        published = folder.rename(step_folder(self._run_dir, manifest["step"]))
        _sync(folder.parent)

        if suspect:
            outdated = [self._suspect] if self._suspect else []
        else:
            outdated = list_checkpoints(self._run_dir)[: -self._keep]
        self._suspect = published if suspect else None
        for old in outdated:
            self._delete(old, ours={path.name for path in published.iterdir()})

    def _delete(self, folder: Path, ours: set[str]) -> None:
        """What someone else put into the checkpoint, such as an export or its scores, moves next door."""
        if folder.is_symlink() or not (folder / MANIFEST).exists():
            return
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


def state_of(engine: Engine) -> dict[str, Tensor]:
    """The live tensors that a checkpoint holds."""
    return _weights(engine.model) | _optimizer(engine)


def load(folder: Path, engine: Engine, world: World, *, optimizer: bool) -> None:
    load_weights(folder, engine.model, world)
    engine.adopt_weights()
    if optimizer:
        _read(_optimizer(engine), CheckpointReader(folder), world)


def load_weights(folder: Path, model: nn.Module, world: World) -> None:
    reader = CheckpointReader(folder)
    weights = _weights(model)
    saved = {key for key in reader.tensors if key.startswith(WEIGHTS)}
    if unused := sorted(key for key in saved - weights.keys() if not key.endswith("global_load")):
        raise JobError(f"the checkpoint {folder} holds {unused[0]}, which this model has no place for")
    _read({key: t for key, t in weights.items() if key in saved or not key.endswith(_BALANCE_STATE)}, reader, world)


def load_buffers(folder: Path, model: nn.Module, world: World) -> None:
    reader = CheckpointReader(folder)
    wanted = reader.tensors.keys() & {WEIGHTS + key for key, _ in model.named_buffers()}
    _read({key: tensor for key, tensor in _weights(model).items() if key in wanted}, reader, world)


def load_if_there(folder: Path, state: dict[str, Tensor], world: World) -> None:
    reader = CheckpointReader(folder)
    if saved := {key: tensor for key, tensor in state.items() if key in reader.tensors}:
        _read(saved, reader, world)


def _read(state: dict[str, Tensor], reader: CheckpointReader, world: World) -> None:
    try:
        dcp.load(state, storage_reader=reader, process_group=world.control)
    except dcp.CheckpointException as error:
        for _, (cause, _) in sorted(error.failures.items()):
            if isinstance(cause, DamagedCheckpointError):
                raise cause from None
        raise JobError(f"cannot load the checkpoint {reader.path}: {_cause(error)}") from error


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Beside adapters, frozen parameters are left out: they are in the base's files."""
    parameters = model.named_parameters(remove_duplicate=False) if find_updates(model) else ()
    frozen = {key for key, parameter in parameters if not parameter.requires_grad}
    return {WEIGHTS + key: tensor for key, tensor in global_state_dict(model).items() if key not in frozen}


def _optimizer(engine: Engine) -> dict[str, Tensor]:
    return {_OPTIMIZER + key: tensor for key, tensor in engine.optimizer_state().items()}


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, stamp: str, on_finish: Callable[[], None]) -> None:
        super().__init__(folder, per_thread_copy_ahead=0)  # or its thread would start CUDA on the first GPU
        self._folder, self._stamp, self._on_finish = folder, stamp, on_finish

    def write_data(self, *args: Any, **kwargs: Any) -> Any:
        try:
            written = super().write_data(*args, **kwargs)
        except RuntimeError as error:  # torch.save reports a full disk as an "unexpected pos"
            raise system_error_behind(error) or error from None
        for name in {result.storage_data.relative_path for result in written.value()}:
            with open(self._folder / name, "ab") as shard:
                shard.write(self._stamp.encode())
            _sync(self._folder / name)
        return written

    def finish(self, *args: Any, **kwargs: Any) -> None:
        super().finish(*args, **kwargs)
        self._on_finish()


def _cause(error: dcp.CheckpointException) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"on rank {rank}, {cause}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
