"""A step's forward and backward passes, and an evaluation's forward passes."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from moe_layer.nn.balance import with_aux_loss
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.fp8_reuse import reuse_fp8_weights
from moe_layer.parallel.dispatch.fixed import FixedDispatcher
from moe_layer.parallel.dispatch.traffic import meter_of
from moe_layer.step.graphs import Graphs, noting_host_waits
from moe_layer.step.in_place import accumulating_in_place
from moe_layer.step.layers import Layers
from moe_layer.train.data.batch import Batch, MicroBatch
from moe_layer.train.engines.engine import Engine
from moe_layer.train.launch.world import World
from moe_layer.train.monitor import Monitor
from moe_layer.train.settings.config import Config

_REHEARSALS = 2  # the first pass compiles, and the second shows whether anything else waits for the GPU
_GRAPH_INPUTS = ("input_ids", "labels", "position_ids", "mask")

Phase = Callable[[str], AbstractContextManager[object]]


class Passes:
    """`accumulate_gradients` and `evaluate` return each micro-batch's summed loss."""

    def __init__(self, config: Config, world: World, engine: Engine, monitor: Monitor) -> None:
        self._config, self._world, self._engine, self._monitor = config, world, engine, monitor
        train, model = config.train, engine.model
        self._layers = Layers(
            model, compile=bool(train.compile), recompute=train.recompute or "none", say=monitor.message
        )
        for _, experts in routed_experts(model):
            if isinstance(experts.dispatcher, FixedDispatcher):
                experts.dispatcher.exchange.trusting = True  # every rank has as many micro-batches, of one shape
        self._graphs: Graphs | None = None
        self._rehearsed = 0
        if train.cuda_graphs and not self._gives_up_graphs(self._obstacle_to_graphs()):
            self._graphs = Graphs(world.device, meter_of(model))

    def accumulate_gradients(self, batch: Batch) -> list[Tensor]:
        with self._monitor.phase("data"):
            micro_batches = [self._on_device(micro) for micro in batch.micro_batches]
            scales = self._scales(batch)
        replays, losses = self._graphs is not None and self._rehearsed >= _REHEARSALS, []
        with nullcontext() if replays else self._in_python():
            for index, micro in enumerate(micro_batches):
                run = self._replayed if replays else self._launched
                losses.append(run(micro, scales[index], index == 0, index == len(micro_batches) - 1))
        return losses

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> list[Tensor]:
        self.close()  # an evaluation needs the graphs' memory, and the next step captures them again
        model = self._engine.model.eval()
        with self._reusing_fp8_weights():
            losses = [self._engine.forward(self._on_device(micro)) for micro in batch.micro_batches]
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # or the next graph would be captured without its all-gather
        model.train()
        return losses

    def close(self) -> None:
        if self._graphs is not None:
            self._graphs.release()

    @property
    def _in_graphs(self) -> bool:
        """The compiler's or CUDA's."""
        return self._layers.compiled or self._graphs is not None

    def _launched(self, micro: MicroBatch, scales: Tensor, first: bool, last: bool) -> Tensor:
        if self._graphs is None:
            return self._pass(micro, scales, last, self._monitor.phase)
        self._rehearsed += 1
        checks = self._rehearsed == _REHEARSALS
        noting: AbstractContextManager[list[str]] = noting_host_waits() if checks else nullcontext([])
        with self._graphs.rehearsing(), self._monitor.phase("forward_backward"), noting as waits:
            loss = self._pass(micro, scales, last, nullcontext)
        if checks and self._world.any(bool(waits)):
            self._gives_up_graphs(f"the model waits for the GPU in {waits[0] if waits else 'another rank'}")
        elif checks:
            self._gives_up_graphs(self._obstacle_to_graphs())  # the layers may have failed to compile
        return loss

    def _replayed(self, micro: MicroBatch, scales: Tensor, first: bool, last: bool) -> Tensor:
        assert self._graphs is not None
        kind = (first, last) if self._config.train.reduce_once else None
        inputs = [*(getattr(micro, name) for name in _GRAPH_INPUTS), scales]
        with self._monitor.phase("forward_backward"):
            return self._graphs.replay(kind, functools.partial(self._captured_pass, micro, last), inputs)

    def _captured_pass(self, like: MicroBatch, last: bool, inputs: Sequence[Tensor]) -> Tensor:
        micro = replace(like, **dict(zip(_GRAPH_INPUTS, inputs[:-1], strict=True)))  # type: ignore[arg-type]
        with self._in_python():
            return self._pass(micro, inputs[-1], last, nullcontext)

    def _pass(self, micro: MicroBatch, scales: Tensor, last: bool, phase: Phase) -> Tensor:
        engine = self._engine
        with phase("forward"):
            total = engine.forward(micro)
            loss = with_aux_loss(total * scales[0], engine.model, weight=scales[1])
        with phase("backward"):
            engine.backward(loss, last=last)
        return total.detach()

    def _scales(self, batch: Batch) -> Tensor:
        """Of each micro-batch's loss and auxiliary loss. Engines average over ranks, and both are global means."""
        ranks, device = self._world.size, self._world.device
        scales = [[ranks / max(batch.targets, 1), micro.tokens * ranks / batch.tokens] for micro in batch.micro_batches]
        return torch.tensor(scales, pin_memory=device.type == "cuda").to(device, non_blocking=True)

    def _on_device(self, micro: MicroBatch) -> MicroBatch:
        if micro.mask is None and self._in_graphs:  # one graph then serves padded rows too
            micro = replace(micro, mask=torch.ones_like(micro.input_ids, dtype=torch.bool))
        return micro.to(self._world.device)

    def _in_python(self) -> AbstractContextManager[object]:
        """What a pass needs around it, unless it is replayed."""
        with ExitStack() as stack:
            stack.enter_context(accumulating_in_place(self._engine.model))
            stack.enter_context(self._reusing_fp8_weights())
            return stack.pop_all()

    def _reusing_fp8_weights(self) -> AbstractContextManager[object]:
        """A graph quantises for itself, since it cannot ask whether the weights have changed."""
        return nullcontext() if self._in_graphs else reuse_fp8_weights(self._engine.model)

    def _obstacle_to_graphs(self) -> str | None:
        world = self._world
        obstacles = {
            "they need a GPU": world.device.type != "cuda",
            "DeepSpeed's backward cannot be captured": self._config.engine.name != "fsdp",
            "ranks that share a GPU talk through the host": world.size > 1 and dist.get_backend() == "gloo",
            "its recurrent layers run one document at a time": self._engine.model.restarts is not None,
            "counted dispatch waits for the host": self._layers.waits_for_host,
            "recomputing layers that are not compiled reads the random state": self._layers.checkpointed_eagerly,
        }
        return next((obstacle for obstacle, present in obstacles.items() if present), None)

    def _gives_up_graphs(self, obstacle: str | None) -> bool:
        if obstacle is not None:
            self._monitor.message(f"Micro-batches run without CUDA graphs: {obstacle}")
            self.close()
            self._graphs = None
        return obstacle is not None
