"""`Step`: the forward and backward passes of one optimizer step, as fast as the model and its batches allow."""

import functools
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from moe_layer.core.assignments import assigned
from moe_layer.core.checks import require
from moe_layer.nn.balance import noting_aux_loss, with_aux_loss
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.fp8_reuse import reuse_fp8_weights
from moe_layer.nn.layer import moe_layers
from moe_layer.parallel.placement import is_split
from moe_layer.step.capture import noting_host_waits
from moe_layer.step.gradients import KeptGradients
from moe_layer.step.halves import HalvedExperts
from moe_layer.step.in_place import accumulating_in_place
from moe_layer.step.layers import Layers, layers_of
from moe_layer.step.pass_graphs import MicroBatch, PassGraphs
from moe_layer.step.reporting import Observer

_REHEARSALS = 2  # the first pass compiles, and the second shows whether anything else waits for the GPU

Phase = Callable[[str], AbstractContextManager[object]]


class Step:
    """`step(micro_batches)` adds the gradient of each micro-batch's loss to `.grad`, and returns the losses.

    It gives what `loss_fn(model, micro_batch).backward()` would for each in turn. Blocks are compiled, and while the
    micro-batches keep their shape, each is replayed as one CUDA graph, in which `loss_fn`'s Python does not run again.

    Args:
        loss_fn: takes the model and a dict, and returns a scalar. Unless it calls `with_aux_loss`, that is added here.
        recompute: "none", "experts", "most" or "all". None: as little as memory allows.
        compile: None: on a GPU. For a model from `hf.optimize`, give these two there.
        cuda_graphs: None: on a GPU, where the model allows it.
        reduce_once: FSDP2 gathers the weights and reduces their gradients once a step, which takes more memory.
        backward: replaces `loss.backward()`, as an engine's own must. It is told whether the micro-batch is the last.
        observer: gets the messages, and times the phases. By default messages are logged.
    """

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[[Any, Any], Tensor],
        *,
        recompute: str | None = None,
        compile: bool | None = None,
        cuda_graphs: bool | None = None,
        reduce_once: bool = False,
        backward: Callable[[Tensor, bool], None] | None = None,
        observer: Observer | None = None,
    ) -> None:
        require(isinstance(model, nn.Module), "model", "a torch.nn.Module", type(model))
        require(callable(loss_fn), "loss_fn", "a function of the model and a micro-batch", type(loss_fn))
        require(not reduce_once or isinstance(model, FSDPModule), "reduce_once", "False without parallelize", True)
        layers = layers_of(model)
        if layers is not None and (recompute, compile) != (None, None):
            raise ValueError(
                "this model's layers are optimized already: give recompute and compile where that was done"
            )
        self._layers = layers or Layers(model, recompute=recompute, compile=compile)
        self._layers.observer = self._observer = observer or self._layers.observer
        self._layers.uses_graphs = cuda_graphs is not False
        self._model, self._loss_fn, self._backward = model, loss_fn, backward
        self._asked_graphs, self._reduces_once = cuda_graphs, reduce_once
        self._shapes, self._constants = _Streak(), _Streak()
        self._graphs: PassGraphs | None = None
        self._gradients = KeptGradients()
        self._is_prepared, self._rehearsed = False, 0

    def __call__(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        """Call it on every rank, with as many micro-batches. Tensors on the host are moved to the model's GPU."""
        self._prepare()
        layers = self._layers
        with self._observer.phase("data"):
            batches = [self._on_device(micro_batch) for micro_batch in _checked(micro_batches)]
        is_steady, may_replay = self._observe(batches)
        graphs = self._graphs if may_replay else None
        replays, losses = graphs is not None and self._rehearsed >= _REHEARSALS, []
        self._gradients.attach()
        in_python: AbstractContextManager[list[nn.Parameter]] = nullcontext([]) if replays else self._in_python()
        with (
            assigned([(layers, "is_steady", is_steady)]),
            self._fsdp_settings(),
            self._halves.holding(len(batches)) as halved,
            in_python as added_in_place,
        ):
            for index, batch in enumerate(batches):
                first, last = index == 0, index == len(batches) - 1
                if replays:
                    losses.append(self._replayed(batch, first, last))
                elif may_replay and self._graphs is not None:
                    losses.append(self._rehearse(batch, last))
                else:
                    losses.append(self._pass(batch, last, self._observer.phase))
        if not replays and layers.device.type == "cuda":
            self._gradients.adopt(self._parameters if graphs is not None else [*halved, *added_in_place])
        return torch.stack(losses)

    @torch.no_grad()
    def evaluate(self, micro_batches: Iterable[MicroBatch]) -> Tensor:
        """Each micro-batch's loss, in evaluation mode and with no gradient."""
        self._prepare()
        self.release()
        layers, model = self._layers, self._model
        batches = [self._on_device(micro_batch) for micro_batch in _checked(micro_batches)]
        shapes = layers.agree(_digest(tuple(_described(batch)[0] for batch in batches)))
        is_steady = (
            None not in shapes and len(set(shapes)) == 1 and self._shapes.has_lasted and not layers.sheds_padding
        )
        modes = [(module, "training", False) for module in model.modules()]
        with (
            assigned([*modes, (layers, "is_steady", is_steady), (layers, "sheds_padding", False)]),
            self._reusing_fp8_weights(),
        ):
            losses = []
            for batch in batches:
                with layers.running("steady" if layers.is_steady else "varying"):
                    losses.append(self._loss_fn(model, batch))
        return torch.stack(losses)

    def release(self) -> None:
        """Frees the CUDA graphs' memory. The next step captures them again.

        NCCL cannot close a communicator that a graph still uses, so call this before `destroy_process_group`.
        """
        self._layers.release_graphs()

    def _prepare(self) -> None:
        if self._is_prepared:
            return
        self._is_prepared, layers, model = True, self._layers, self._model
        layers.prepare()
        self._units = [module for module in model.modules() if isinstance(module, FSDPModule)]
        self._parameters, self._halves = list(model.parameters()), HalvedExperts(model)
        self._experts = [experts for _, experts in routed_experts(model)]
        self._has_aux_loss = any(layer.config.has_aux_loss for _, layer in moe_layers(model))
        if self._asked_graphs or (self._asked_graphs is None and layers.device.type == "cuda"):
            if (obstacle := self._obstacle_to_graphs()) is None:
                self._graphs = PassGraphs(model, layers.device)
                layers.graphs.append(self._graphs)
            else:
                self._disable_graphs(obstacle)

    def _on_device(self, micro_batch: MicroBatch) -> MicroBatch:
        device = self._layers.device

        def moved(value: Any) -> Any:
            if not isinstance(value, Tensor) or not value.is_cpu or device.type != "cuda":
                return value
            return value.pin_memory().to(device, non_blocking=True)

        return {name: moved(value) for name, value in micro_batch.items()}

    def _observe(self, batches: list[MicroBatch]) -> tuple[bool, bool]:
        """Whether this step has the shapes of the last ones, and whether a graph of those would be right for it."""
        shapes, constants = zip(*map(_described, batches), strict=True)
        state: list[Hashable] = [
            self._model.training,
            torch.is_autocast_enabled("cuda"),
            self._reduces_once and len(batches),
        ]
        state += [self._halves.pays_for(len(batches))]
        state += [(parameter.data_ptr(), parameter.requires_grad) for parameter in self._parameters]
        state += [experts.slot_of_expert is None for experts in self._experts]  # the first `rebalance` makes the table
        own = len(batches), _digest(shapes), _digest(constants), hash(tuple(state)), self._layers.sheds_padding
        is_captured = self._graphs is not None and self._graphs.is_captured
        everyones = self._layers.agree((*own, is_captured))
        counts, all_shapes, all_constants, states, shed_padding, are_captured = zip(*everyones, strict=True)
        if is_captured and not all(are_captured):  # a rank has needed their memory, and ranks capture together
            self.release()
        if len(set(counts)) > 1:
            raise ValueError(f"every rank must give a step as many micro-batches, got {list(counts)}")
        is_uniform = None not in all_shapes and len(set(all_shapes)) == 1
        is_steady = self._shapes.continues(all_shapes[0] if is_uniform else None)
        is_constant = self._constants.continues(None if None in all_constants else (all_shapes, all_constants, states))
        # A model that sheds its padding replays layer by layer, which beats one graph that computes on the padding.
        may_replay = is_steady and is_constant and not any(shed_padding)
        if self._graphs is not None and not may_replay and self._rehearsed:
            self._graphs.release()
            self._rehearsed = 0
        return is_steady and not any(shed_padding), may_replay

    def _rehearse(self, batch: MicroBatch, last: bool) -> Tensor:
        assert self._graphs is not None
        layers, self._rehearsed = self._layers, self._rehearsed + 1
        checks = self._rehearsed == _REHEARSALS and not layers.sheds_padding
        noting: AbstractContextManager[list[str]] = noting_host_waits() if checks else nullcontext([])
        may_wait = self._rehearsed == 1 or layers.sheds_padding
        with (
            self._graphs.rehearsing(),
            self._observer.phase("forward_backward"),
            noting as waits,
            assigned([(layers, "may_wait", may_wait)]),
        ):
            loss = self._pass(batch, last, nullcontext)
        if checks:  # by now the layers may also have failed to compile
            obstacle = f"the model waits for the GPU in {waits[0]}" if waits else self._obstacle_to_graphs()
            if obstacle := next(filter(None, layers.agree(obstacle)), None):
                self._disable_graphs(obstacle)
        return loss

    def _replayed(self, batch: MicroBatch, first: bool, last: bool) -> Tensor:
        assert self._graphs is not None
        kind = (first, last) if self._reduces_once else None
        with self._observer.phase("forward_backward"):
            return self._graphs.replay(kind, functools.partial(self._captured_pass, last=last), batch)

    def _captured_pass(self, batch: MicroBatch, last: bool) -> Tensor:
        with self._in_python(), assigned([(self._layers, "may_wait", False)]):
            return self._pass(batch, last, nullcontext)

    def _pass(self, batch: MicroBatch, last: bool, phase: Phase) -> Tensor:
        model: Any = self._model
        defers = isinstance(model, DistributedDataParallel) and not last
        with model.no_sync() if defers else nullcontext():
            with phase("forward"), self._layers.running("steady" if self._layers.is_steady else "varying"):
                loss = self._loss(batch)
            with phase("backward"):
                if self._reduces_once:
                    model.set_requires_gradient_sync(last)
                    model.set_reshard_after_backward(last)
                if self._backward is None:
                    loss.backward()
                else:
                    self._backward(loss, last)
        return loss.detach()

    def _loss(self, batch: MicroBatch) -> Tensor:
        with noting_aux_loss() as calls:
            loss = self._loss_fn(self._model, batch)
        is_scalar = isinstance(loss, Tensor) and loss.ndim == 0
        require(is_scalar, "the result of loss_fn", "a scalar tensor", getattr(loss, "shape", type(loss)))
        return with_aux_loss(loss, self._model) if self._has_aux_loss and not calls else loss

    def _fsdp_settings(self) -> AbstractContextManager[object]:
        """They end with the step, so that an evaluation between steps neither leaves nor finds gathered weights."""
        for unit in self._units:
            unit.reshard()  # or a graph would be captured without its all-gather
        stack = ExitStack()
        for unit in self._units if self._reduces_once else ():
            if unit is not self._model:  # FSDP2 keeps its root gathered anyway
                unit.set_reshard_after_forward(False, recurse=False)
                stack.callback(unit.set_reshard_after_forward, True, recurse=False)
        return stack

    @contextmanager
    def _in_python(self) -> Iterator[list[nn.Parameter]]:
        """What a pass needs around it, unless it is replayed. Yields the parameters that backward adds to in place."""
        with accumulating_in_place(self._model) as parameters, self._reusing_fp8_weights():
            yield parameters

    def _reusing_fp8_weights(self) -> AbstractContextManager[object]:
        """A graph quantises for itself, since it cannot ask whether the weights have changed."""
        is_compiled_or_captured = self._layers.compiles_whole or self._graphs is not None
        return nullcontext() if is_compiled_or_captured else reuse_fp8_weights(self._model)

    def _obstacle_to_graphs(self) -> str | None:
        layers, model = self._layers, self._model
        on_gloo = is_split(model) and dist.get_world_size() > 1 and dist.get_backend() == "gloo"
        obstacles = {
            "they need a GPU": layers.device.type != "cuda",
            "the engine's backward cannot be captured": self._backward is not None,
            "DistributedDataParallel's hooks cannot be captured": isinstance(model, DistributedDataParallel),
            "ranks that share a GPU talk through the host": on_gloo,
            "counted dispatch waits for the host": layers.waits_for_host,
            "recomputing layers that are not compiled reads the random state": layers.repeats_eagerly,
        }
        return next((obstacle for obstacle, present in obstacles.items() if present), None)

    def _disable_graphs(self, reason: str) -> None:
        self._observer.message(f"Micro-batches run without CUDA graphs: {reason}")
        if self._graphs is not None:
            self._graphs.release()
            self._layers.graphs.remove(self._graphs)
        self._graphs = None


class _Streak:
    """Says whether a value has stayed the same for long enough to build on. Each change doubles how long that is."""

    def __init__(self) -> None:
        self._value: Hashable = None
        self._is_first, self._patience, self._to_go = True, 1, 0

    def continues(self, value: Hashable) -> bool:
        """None never continues."""
        if value is None or (value != self._value and not self._is_first):
            self._patience *= 2 if self._to_go == 0 else 1
            self._to_go = self._patience // 2
        elif self._to_go > 0:
            self._to_go -= 1
        self._value, self._is_first = value, False
        return self.has_lasted

    @property
    def has_lasted(self) -> bool:
        return self._to_go == 0


def _checked(micro_batches: Iterable[MicroBatch]) -> list[MicroBatch]:
    expected = "a non-empty list of dicts"
    require(not isinstance(micro_batches, Mapping | Tensor), "micro_batches", expected, type(micro_batches))
    batches = list(micro_batches)
    require(
        bool(batches) and all(isinstance(each, Mapping) for each in batches),
        "micro_batches",
        expected,
        [type(each) for each in batches],
    )
    return batches


def _described(batch: MicroBatch) -> tuple[str, str | None]:
    """Its tensors' shapes, and its other values. Those are None if one may hide a tensor from a graph."""
    shapes = {name: (*value.shape, value.dtype) for name, value in batch.items() if isinstance(value, Tensor)}
    others = {name: value for name, value in batch.items() if name not in shapes}
    are_plain = all(isinstance(value, bool | int | float | str | None) for value in others.values())
    return repr(shapes), repr(others) if are_plain else None


def _digest(descriptions: tuple[str | None, ...]) -> int | None:
    """The same on every rank for the same description. None unless all micro-batches have one and the same."""
    first = descriptions[0]
    return zlib.crc32(first.encode()) if first is not None and len(set(descriptions)) == 1 else None
