"""The tensors of a checkpoint: which they are, and loading them in any layout."""

from pathlib import Path
from typing import Protocol

import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from moe_layer.lora.updates import find_updates
from moe_layer.parallel import global_state_dict
from moe_layer.parallel.checkpoint.manifest import WEIGHTS, DamagedCheckpointError
from moe_layer.parallel.checkpoint.reader import CheckpointReader
from moe_layer.parallel.checkpoint.writer import first_failure
from moe_layer.train.errors import JobError
from moe_layer.train.launch.world import World

OWN_STATE = "optimizer.rank_"  # starts the key of a tensor that one rank alone has
_OPTIMIZER = "optimizer."
_BALANCE_STATE = ("selection_bias", "global_load")  # comes and goes with moe.*, and starts at zero


class Trainable(Protocol):
    """What a checkpoint needs of an engine."""

    @property
    def model(self) -> nn.Module: ...

    def optimizer_state(self) -> dict[str, Tensor]: ...

    def adopt_weights(self) -> None: ...


def state_of(engine: Trainable) -> dict[str, Tensor]:
    """The live tensors that a checkpoint holds."""
    return _weights(engine.model) | _optimizer(engine)


def load(folder: Path, engine: Trainable, world: World, *, optimizer: bool) -> None:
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
        raise JobError(f"cannot load the checkpoint {reader.path}: {first_failure(error)}") from error


def _weights(model: nn.Module) -> dict[str, Tensor]:
    """Beside adapters, frozen parameters are left out: they are in the base's files."""
    parameters = model.named_parameters(remove_duplicate=False) if find_updates(model) else ()
    frozen = {key for key, parameter in parameters if not parameter.requires_grad}
    return {WEIGHTS + key: tensor for key, tensor in global_state_dict(model).items() if key not in frozen}


def _optimizer(engine: Trainable) -> dict[str, Tensor]:
    return {_OPTIMIZER + key: tensor for key, tensor in engine.optimizer_state().items()}
