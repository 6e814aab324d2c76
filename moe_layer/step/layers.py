"""Runs a model's repeated blocks compiled, recomputed as far as memory demands, and in step with the other ranks."""

import functools
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from moe_layer.core.assignments import Assignment, assigned
from moe_layer.core.checks import require, require_one_of
from moe_layer.core.storage import let_segments_grow
from moe_layer.core.tracing import compiler_settings, tracing_errors
from moe_layer.nn.blocks import find_blocks
from moe_layer.nn.experts import routed_experts
from moe_layer.nn.layer import moe_layers
from moe_layer.parallel.context import context_of
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.dispatch.connect import prefer_fixed_dispatch
from moe_layer.parallel.dispatch.slots import PeerNotCompiledError
from moe_layer.parallel.dispatch.traffic import meter_of
from moe_layer.parallel.fp32_unit import in_fp32_unit
from moe_layer.parallel.groups import gather_with_block
from moe_layer.parallel.placement import is_split
from moe_layer.step.agreement import agreement_of
from moe_layer.step.block_parts import BlockParts
from moe_layer.step.budget import Budget
from moe_layer.step.compiling import compiled, compiled_part, hidden_of, shareable_arguments
from moe_layer.step.fitting import Fitting
from moe_layer.step.layer_call import CallContext
from moe_layer.step.layer_graphs import GraphedPass, LayerGraphs
from moe_layer.step.recompute import (
    LEVELS,
    LayerForward,
    Recompute,
    class_forward,
    repeats_whole_layers,
    selective_forward,
)
from moe_layer.step.reporting import LoggingObserver, Observer, StepError, first_line
from moe_layer.step.takeover import Forward, handler_of, take_over_forward

# From pass to pass: the same; with any number of tokens; one sequence, of a length that `bucket_of` gives.
Shapes = Literal["steady", "varying", "bucketed"]

_SPECULATIVE_SHARE = 0.5  # of the free memory, for graphs of more tokens than have come yet


class Graphs(Protocol):
    @property
    def reserved_bytes(self) -> int: ...

    def release(self) -> None: ...


class _Status(NamedTuple):
    """What a rank is about to do."""

    shape: tuple[int, ...]
    recompute: tuple[str, int]  # the least that it has room for
    is_new: bool  # so that it may have to compile
    failure: str | None  # why it cannot
    has_room_for_graphs: bool
    graphs_state: int


@dataclass
class _Pass:
    shapes: Shapes
    may_compile: bool
    other_bytes: int
    contexts: ExitStack = field(default_factory=ExitStack)
    levels: dict[nn.Module, str] | None = None  # the first layer's call decides these, and what follows
    compiled: bool = False
    checks_shapes: bool = True
    may_capture: bool = False  # decides the compiler's backend, and so must not follow the memory
    graphed: GraphedPass | None = None
    unannounced_failure: str | None = None  # to compile, which the other ranks learn of at the next exchange


class Layers:
    """Takes over each block's `forward`, within `running`. FSDP2's hooks lie outside that, and are not compiled."""

    forward: LayerForward = staticmethod(class_forward)  # what is compiled
    # `Step` sets these two: whether its micro-batches keep their shape, and whether it is not about to capture one.
    is_steady, may_wait = False, True

    def __init__(
        self,
        model: nn.Module,
        *,
        recompute: str | Recompute | None = None,
        compile: bool | None = None,
        root: nn.Module | None = None,
    ) -> None:
        """`root` is the module that trains, if that is more than the `model` that holds the blocks."""
        if not isinstance(recompute, Recompute):
            require_one_of("recompute", recompute, (None, *LEVELS))
            recompute = None if recompute is None else Recompute(recompute)
        require(compile in (None, True, False), "compile", "None, True or False", compile)
        self.model, self.root, self.blocks = model, model if root is None else root, self.blocks_of(model)
        self.observer: Observer = LoggingObserver()
        self.optimizer: torch.optim.Optimizer | None = None  # if it is known, its state is counted exactly
        self.uses_graphs = True
        self.graphs: list[Graphs] = []  # all that keep memory for this model's passes
        self.sheds_padding = False  # although its micro-batches keep their shape
        self._asked_compile, self._fitting = compile, Fitting(recompute)
        self._failure: str | None = None
        self._seen: set[Hashable] = set()
        self._levels: dict[Recompute, dict[nn.Module, str]] = {}
        self._pass: _Pass | None = None
        self._is_prepared = False
        for block in self.blocks:
            take_over_forward(block, self)

    @staticmethod
    def blocks_of(model: nn.Module) -> list[nn.Module]:
        return find_blocks(model) or [layer for _, layer in moe_layers(model) if layer is not model]

    @contextmanager
    def running(self, shapes: Shapes, *, may_compile: bool = True, other_bytes: int = 0) -> Iterator[None]:
        """Surrounds a forward pass, on every rank. `other_bytes` is the memory that it needs outside the blocks."""
        self.prepare()
        current = _Pass(shapes, may_compile, other_bytes)
        try:
            with assigned([(self, "_pass", current)]), current.contexts:
                yield
        except PeerNotCompiledError as error:
            raise StepError(str(error), "compile") from error

    @contextmanager
    def standing_aside(self) -> Iterator[None]:
        """Within the block, the model runs as if this did not exist."""
        if self.may_wait:
            self.make_room()
        with assigned([(self, "_pass", None)]):
            yield

    def prepare(self) -> None:
        """Happens at the first pass, on every rank, since the model may be moved, adapted or sharded until then."""
        if self._is_prepared:
            return
        self._is_prepared, model = True, self.model
        prefer_fixed_dispatch(model)
        self.agree, self._is_split = agreement_of(model), is_split(model)
        self._block_parts = {block: BlockParts.of(block) for block in self.blocks}
        self._exchanges = [exchange for parts in self._block_parts.values() for exchange in parts.exchanges]
        has_exchanges = bool(self._exchanges) or any(context_of(block) is not None for block in self.blocks)
        self._talks_through_host = has_exchanges and dist.get_backend() == "gloo"
        self._own_graphs = LayerGraphs(meter_of(model))
        self.graphs.append(self._own_graphs)
        self._stored = {parameter for block in self.blocks for parameter in block.parameters()}
        self._stored -= set(in_fp32_unit(model))  # which the model's forward may have gathered already
        self.waits_for_host = any(isinstance(each.dispatcher, AllToAllDispatcher) for _, each in routed_experts(model))
        self.device = next(model.parameters()).device
        if self.device.type == "cuda":
            let_segments_grow()
        self._compiles = self.device.type == "cuda" if self._asked_compile is None else self._asked_compile
        if self._compiles and self.waits_for_host:
            self.observer.message(
                "Counted dispatch waits for the host, so only attention, norms and dense MLPs are compiled"
            )
        elif self._compiles:
            for block in self.blocks:
                gather_with_block(block)

    @property
    def compiles_whole(self) -> bool:
        return self._compiles and not self.waits_for_host and self._failure is None

    @property
    def repeats_eagerly(self) -> bool:
        """Whether backward runs whole layers again in Python."""
        return not self.compiles_whole and repeats_whole_layers(self.recompute)

    @property
    def recompute(self) -> str:
        """The level in use. If none was asked for, it rises when a larger micro-batch needs that, and never falls."""
        return self._fitting.recompute.level

    @property
    def spared_layers(self) -> int:
        """How many layers take the level before that one."""
        return self._fitting.recompute.spared_layers

    def make_room(self) -> None:
        """For work outside the graphs, which cannot use their memory: they go if they hold more than is free.

        Call it on every rank.
        """
        held = sum(graphs.reserved_bytes for graphs in self.graphs)
        if any(self.agree(held > 0 and held > torch.cuda.mem_get_info(self.device)[0])):
            self.release_graphs()

    def release_graphs(self) -> None:
        for graphs in self.graphs:
            graphs.release()

    def forget_graphs(self) -> None:
        """Also lets go of the tensors that they read, such as gradients."""
        if self._is_prepared:
            self._own_graphs.forget()

    def __call__(self, layer: nn.Module, previous: Forward, *args: Any, **kwargs: Any) -> Any:
        return previous(*args, **kwargs) if self._pass is None else self.run(layer, [], args, kwargs)

    def run(self, layer: nn.Module, settings: list[Assignment], args: Any, kwargs: Any) -> Any:
        """The `settings` hold during the layer's forward, and again whenever backward repeats that."""
        current = self._pass
        assert current is not None
        level = (current.levels or self._begin(current, hidden_of(args, kwargs)))[layer]
        parts = self._block_parts[layer]
        settings = settings + parts.adapter_settings
        if current.compiled:
            try:
                with assigned(settings):
                    return self._run_compiled(current, layer, level, args, kwargs)
            except tracing_errors() as error:
                self._give_up_compiling(current, layer, error)
        if current.unannounced_failure is not None and parts.exchanges:
            reason, current.unannounced_failure = current.unannounced_failure, None
            parts.exchanges[0].require_all_uncompiled(reason)
        eager = functools.partial(self._run_eagerly, layer, settings + self._compiled_parts(current, layer), **kwargs)
        if repeats_whole_layers(level):
            return checkpoint(eager, *args, use_reentrant=False)
        return eager(*args)

    def _begin(self, current: _Pass, hidden: Tensor) -> dict[nn.Module, str]:
        """Decides, with the other ranks, how this pass runs. Returns each layer's level of recomputation."""
        trains, tokens = torch.is_grad_enabled(), hidden.shape[: 2 if hidden.ndim > 2 else 1].numel()
        own = self._status(current, hidden, tokens)
        statuses = [_Status(*each) for each in self.agree(tuple(own))]
        self._adopt(statuses)
        alike = len({status.shape for status in statuses}) == 1
        recompute = self._fitting.recompute
        current.levels = self._levels_at(recompute if trains else Recompute("none"))
        # A compiled layer cannot pad its tokens to the other ranks' count.
        current.compiled = self.compiles_whole and current.may_compile and (alike or not self._exchanges)
        current.checks_shapes = not alike or any(status.is_new for status in statuses)
        skips = [(exchange, "skips_shape_check", not current.checks_shapes) for exchange in self._exchanges]
        current.contexts.enter_context(assigned(skips))
        self._set_expert_recompute(current)
        if self._compiles:
            current.contexts.enter_context(compiler_settings())

        def is_roomy(tokens: int) -> bool:
            return all(self.agree(self._has_room_for_graphs(recompute, tokens, current, share=_SPECULATIVE_SHARE)))

        current.may_capture = current.shapes == "bucketed" and self._may_capture(hidden)
        if current.compiled and current.may_capture and all(status.has_room_for_graphs for status in statuses):
            current.graphed = GraphedPass(self._own_graphs, tokens, hidden.device, self.make_room, is_roomy)
        elif self.may_wait:
            self.make_room()
        return current.levels

    def _levels_at(self, recompute: Recompute) -> dict[nn.Module, str]:
        if recompute not in self._levels:
            levels = recompute.by_layer([parts.sizes for parts in self._block_parts.values()])
            self._levels[recompute] = dict(zip(self.blocks, levels, strict=True))
        return self._levels[recompute]

    def _status(self, current: _Pass, hidden: Tensor, tokens: int) -> _Status:
        trains, recompute = torch.is_grad_enabled(), self._fitting.recompute
        if self._measures_memory(hidden) and (self._fitting.is_open or current.shapes == "bucketed"):
            is_compiled = self.compiles_whole and current.may_compile
            measure = functools.partial(
                Budget, self.root, self.blocks, hidden, compiled=is_compiled, optimizer=self.optimizer
            )
            # Where lengths vary, spare memory does more for the graphs of longer passes, and as room for those.
            by_layer = current.shapes == "steady"
            graphed = is_compiled and current.shapes == "bucketed" and self._may_capture(hidden)
            recompute = self._fitting.recompute_for(
                tokens, current.other_bytes, measure, trains=trains, by_layer=by_layer, graphed=graphed
            )
        kind = (hidden.shape, trains, self.model.training, recompute, current.shapes)
        is_new = kind not in self._seen
        self._seen.add(kind)
        has_room = current.shapes == "bucketed" and self._has_room_for_graphs(recompute, tokens, current)
        return _Status(tuple(hidden.shape), (*recompute,), is_new, self._failure, has_room, self._own_graphs.state)

    def _adopt(self, statuses: list[_Status]) -> None:
        """All ranks recompute, compile and capture alike, since their exchanges would differ otherwise."""
        recompute = max((Recompute(*status.recompute) for status in statuses), key=lambda each: each.amount)
        if recompute != self._fitting.recompute or len({status.graphs_state for status in statuses}) > 1:
            self._fitting.recompute, self._own_graphs.surprises = recompute, 0
            self._own_graphs.forget()
        if self._failure is None and (failed := [each.failure for each in statuses if each.failure is not None]):
            self._failure = failed[0]
            self.observer.message(f"On another rank, {failed[0]}")

    def _measures_memory(self, hidden: Tensor) -> bool:
        return hidden.is_cuda and any(parts.experts for parts in self._block_parts.values())

    def _has_room_for_graphs(self, recompute: Recompute, tokens: int, current: _Pass, share: float = 1.0) -> bool:
        """With no gradient, a layer keeps no more than it does at the highest level."""
        recompute = recompute if torch.is_grad_enabled() else Recompute(LEVELS[-1])
        return self._fitting.has_room(recompute, tokens, current.other_bytes, share=share)

    def _may_capture(self, hidden: Tensor) -> bool:
        return self.uses_graphs and hidden.is_cuda and self.may_wait and not self._talks_through_host

    def _is_gathered(self, tensor: Tensor) -> bool:
        return self._is_split and isinstance(tensor, nn.Parameter) and tensor not in self._stored

    def _set_expert_recompute(self, current: _Pass) -> None:
        """A layer that runs again as a whole makes the experts' pre-activation anyway."""
        settings = [
            (experts, "recomputes", level != "none" and (current.compiled or not repeats_whole_layers(level)))
            for block, level in (current.levels or {}).items()
            for experts in self._block_parts[block].experts
        ]
        current.contexts.enter_context(assigned(settings))

    def _run_compiled(self, current: _Pass, layer: nn.Module, level: str, args: Any, kwargs: Any) -> Any:
        args, kwargs, axes = shareable_arguments(layer, args, kwargs, tokens_vary=current.shapes != "steady")
        function = compiled(selective_forward(level, self.forward), graphed=current.may_capture)
        if current.graphed is None:
            return function(layer, *args, **kwargs)
        with current.graphed.layer(CallContext(axes, self._is_gathered, self._block_parts[layer].balanced)):
            return function(layer, *args, **kwargs)

    def _compiled_parts(self, current: _Pass, layer: nn.Module) -> list[Assignment]:
        if not (self._compiles and self.waits_for_host and current.may_compile):
            return []
        dense = (part for part in layer.children() if not any(routed_experts(part)))
        return [(part, "forward", functools.partial(compiled_part(), part)) for part in dense]

    def _run_eagerly(self, layer: nn.Module, settings: list[Assignment], /, *args: Any, **kwargs: Any) -> Any:
        with assigned(settings):
            return self.forward(layer, *args, **kwargs)

    def _give_up_compiling(self, current: _Pass, layer: nn.Module, error: Exception) -> None:
        reason = first_line(getattr(error, "inner_exception", error))
        self._failure = f"{type(layer).__name__} does not compile whole, so the layers run eagerly: {reason}"
        if self._exchanges and not current.checks_shapes:
            raise StepError(f"{type(layer).__name__} no longer compiles ({reason})", "compile") from error
        self.observer.message(self._failure)
        current.compiled, current.unannounced_failure = False, reason
        self._fitting.start_again()  # eager layers keep more
        self._set_expert_recompute(current)


def layers_of(model: nn.Module) -> Layers | None:
    return next(filter(None, (handler_of(module, Layers) for module in model.modules())), None)
