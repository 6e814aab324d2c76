"""The trainer's batches and its loss, as `Step` takes them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer import hf
from moe_layer.nn.balance import with_aux_loss
from moe_layer.parallel.ranks import from_every_rank
from moe_layer.step import Step
from moe_layer.step.recompute import Recompute
from moe_layer.step.reporting import StepError
from moe_layer.train.data.batch import IGNORED, Batch, MicroBatch
from moe_layer.train.engines.engine import Engine
from moe_layer.train.errors import JobError
from moe_layer.train.launch.world import World
from moe_layer.train.monitor import Monitor
from moe_layer.train.settings.config import Config

_TARGET_STEPS = 8  # the head computes so many eighths of a micro-batch, and each rise needs a new CUDA graph


class Passes:
    """`accumulate_gradients` and `evaluate` return this rank's share of each micro-batch's summed loss."""

    def __init__(self, config: Config, world: World, engine: Engine, monitor: Monitor) -> None:
        train = config.train
        self._world, self._engine, self._fuses_loss = world, engine, train.loss == "fused"
        self._max_targets, self._cp = 0, config.parallel.cp_size
        recompute = Recompute(train.recompute or "none", train.spared_layers or 0)
        hf.optimize(engine.model, recompute=recompute, compile=bool(train.compile))
        self._step = Step(
            engine.model,
            self._loss,
            cuda_graphs=bool(train.cuda_graphs),
            reduce_once=bool(train.reduce_once),
            backward=engine.backward,
            observer=monitor,
        )

    def accumulate_gradients(self, batch: Batch) -> list[Tensor]:
        """Engines average over ranks, so these weights make both the loss and the auxiliary loss global means."""
        readers = self._world.size // self._cp
        weight, self._max_targets = readers / max(batch.targets, 1), max(self._max_targets, _most_targets(batch))
        micro_batches = [
            _inputs(micro, self._max_targets)
            | {"weights": torch.tensor([weight, micro.tokens * readers / batch.tokens])}
            for micro in batch.micro_batches
        ]
        with _as_job_errors(), self._engine.accumulating():
            return list(self._step(micro_batches).double() / (float(torch.tensor(weight)) * self._cp))

    def evaluate(self, batch: Batch) -> list[Tensor]:
        with _as_job_errors():
            losses = self._step.evaluate(_inputs(micro, micro.targets) for micro in batch.micro_batches)
        return list(losses if self._cp == 1 else losses.double() / self._cp)

    def close(self) -> None:
        self._step.release()

    def _loss(self, model: Any, micro: dict[str, Any]) -> Tensor:
        labels = micro["labels"]
        inputs = {name: micro[name] for name in ("input_ids", "position_ids", "moe_mask")}
        inputs |= {"use_cache": False, "output_router_logits": False}
        if self._fuses_loss:
            inputs |= {"labels": labels, "shift_labels": labels, "max_targets": micro["max_targets"]}
            total = self._engine.forward(**inputs, num_items_in_batch=1).loss
        else:
            logits = self._engine.forward(**inputs).logits.flatten(0, 1).float()
            total = F.cross_entropy(logits, labels.flatten(), ignore_index=IGNORED, reduction="sum")
        if "weights" not in micro:
            return total
        return with_aux_loss(total * micro["weights"][0], model, weight=micro["weights"][1])


def _inputs(micro: MicroBatch, max_targets: int) -> dict[str, Any]:
    """Always with a mask, so that one graph serves padded sequences too."""
    mask = torch.ones_like(micro.input_ids, dtype=torch.bool) if micro.mask is None else micro.mask
    tensors = {"input_ids": micro.input_ids, "labels": micro.labels, "position_ids": micro.position_ids}
    return tensors | {"moe_mask": mask, "max_targets": max_targets}


def _most_targets(batch: Batch) -> int:
    """In any micro-batch of any rank, rounded up."""
    step = -(-batch.micro_batches[0].labels.numel() // _TARGET_STEPS)
    return -(-max(from_every_rank(max(micro.targets for micro in batch.micro_batches))) // step) * step


@contextmanager
def _as_job_errors() -> Iterator[None]:
    try:
        yield
    except StepError as error:
        raise JobError(f"{error.cause}: set train.{error.option}=false") from error
