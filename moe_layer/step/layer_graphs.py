"""Replays compiled layers as CUDA graphs inside an ordinary forward and backward, whoever drives those.

This is a backend of `torch.compile`, so it lies below Dynamo's guards: a layer whose Python has changed in any way
arrives here as another function. To autograd a replay is an ordinary op, so hooks, DDP and `autograd.grad` work.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from moe_layer.core.tracing import compile_with_inductor, valid_sizes
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.parallel.placement import local_tensor
from moe_layer.step.buckets import buckets_between
from moe_layer.step.capture import GraphPool
from moe_layer.step.layer_call import CallContext, Compiled, LayerCall, with_sharding
from moe_layer.step.layer_capture import CapturedLayer, CapturedStack, gradients

_MOST_STACKS = 8  # for training, evaluation and reference models, each perhaps with several numbers of chunks
_MOST_SURPRISES = 8  # passes that began like an earlier one and went on differently, before graphs are given up
_AHEAD = 2  # graphs are captured for token counts down to half the fewest seen, and up to twice the most
_FEWEST_PASSES, _MOST_WASTED = 4, 3  # graphs that had to make room so soon, so many times, are not captured again

_current: ContextVar["GraphedPass | None"] = ContextVar("graphed_pass", default=None)


def backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Sequence[Tensor]]:
    run = compile_with_inductor(graph, example_inputs)
    return functools.partial(_call, Compiled(run, valid_sizes(example_inputs)))


def _call(function: Compiled, *args: Any) -> Sequence[Tensor]:
    current = _current.get()
    return function.run(*args) if current is None else current.call(function, args)


@dataclass(eq=False)
class _Stack:
    """The layers' calls in one kind of pass. The first such pass runs without graphs, and so warms the kernels up."""

    calls: list[LayerCall] = field(default_factory=list)
    keys: list[Hashable] = field(default_factory=list)
    is_warm: bool = False
    token_counts: set[int] = field(default_factory=set)  # that have come
    captured_ahead_to: int = 0
    captured: CapturedStack | None = None
    latest_pass: object = None  # whose activations the graphs hold
    intact: int = 0  # so many of the first layers still have those
    passes: int = 0  # since the graphs were captured
    wasted: int = 0  # captures in a row that did not repay their time

    def serves(self, tokens: int) -> bool:
        return all(function.serves(tokens) for function in {call.function for call in self.calls})


class LayerGraphs:
    """The graphs of one model."""

    def __init__(self, meter: TrafficMeter | None) -> None:
        self.stacks: dict[Hashable, _Stack] = {}
        self.surprises = 0
        self._meter = meter

    @property
    def state(self) -> int:
        """The same on all ranks as long as they would decide alike when to capture and when to replay."""
        stacks = self.stacks.values()
        parts = [(each.is_warm, each.wasted, tuple(each.captured.layers if each.captured else ())) for each in stacks]
        return hash((self.surprises, *parts))

    @property
    def reserved_bytes(self) -> int:
        return sum(stack.captured.pool.reserved_bytes for stack in self.stacks.values() if stack.captured)

    def release(self) -> None:
        """Frees the graphs' memory. Later passes capture what they need again."""
        for stack in self.stacks.values():
            if stack.captured is not None:
                stack.wasted = stack.wasted + 1 if stack.passes < _FEWEST_PASSES else 0
            _release(stack)

    def forget(self) -> None:
        self.release()
        self.stacks.clear()

    def new_pool(self, device: torch.device) -> GraphPool:
        return GraphPool(device, self._meter)


@dataclass(eq=False)
class GraphedPass:
    """One forward through the layers."""

    graphs: LayerGraphs
    tokens: int
    device: torch.device
    make_room: Callable[[], None]  # for work that runs outside the graphs that exist
    is_roomy: Callable[[int], bool]  # whether all ranks have memory to spare for graphs of so many tokens
    _stack: _Stack | None = None
    _index: int = 0
    _is_recording: bool = False

    @contextmanager
    def layer(self, context: CallContext) -> Iterator[None]:
        """Surrounds the call of a compiled layer."""
        self._context = context
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def call(self, function: Compiled, args: Sequence[Any]) -> Sequence[Tensor]:
        index, self._index = self._index, self._index + 1
        sizes = {each for each in args if not isinstance(each, Tensor)}
        if sizes != {self.tokens} or self.graphs.surprises >= _MOST_SURPRISES:  # the first: compiled for one size only
            self._abandon()
            return function.run(*args)
        call = LayerCall.of(function, args, self._context)
        key = call.key()
        if index == 0:
            self._begin(key)
        if self._is_recording:
            return self._recorded(call, key, args)
        stack = self._stack
        if stack is None or stack.captured is None or stack.keys[index : index + 1] != [key]:
            self._abandon()
            return function.run(*args)
        stack.intact = index + 1
        layer = stack.captured.layers[self.tokens][index]
        return _Replayed.apply(self, stack, index, layer, *(each for each in args if isinstance(each, Tensor)))

    def _begin(self, key: Hashable) -> None:
        stacks = self.graphs.stacks
        stack = stacks.get(key)
        if stack is None or not stack.is_warm:
            if len(stacks) >= _MOST_STACKS:
                self.graphs.forget()
            self.make_room()
            stack = stacks[key] = _Stack()
            self._is_recording = True
        elif stack.wasted >= _MOST_WASTED:
            self.make_room()
            return
        self._stack, self._key = stack, key
        stack.token_counts.add(self.tokens)
        if not self._is_recording and (stack.captured is None or self.tokens not in stack.captured.layers):
            self._capture(stack)
        stack.latest_pass, stack.passes = self, stack.passes + 1

    def _capture(self, stack: _Stack) -> None:
        """Where lengths vary, their neighbours are captured at once, so that later steps take an even time."""
        wanted = {self.tokens}
        if len(stack.token_counts) > 1 and self.tokens > stack.captured_ahead_to:
            nearby = buckets_between(min(stack.token_counts) // _AHEAD, _AHEAD * max(stack.token_counts))
            wanted.update(each for each in filter(stack.serves, nearby) if each < self.tokens or self.is_roomy(each))
            stack.captured_ahead_to = max(wanted)
        if stack.captured is not None and max(wanted) > max(stack.captured.layers):
            _release(stack)
        if stack.captured is None:
            self.make_room()
            stack.passes = 0
        captured = stack.captured or CapturedStack(stack.calls, self.device, self.graphs.new_pool(self.device))
        stack.captured = None  # if the capture fails, half of it must not stay
        captured.capture(wanted - captured.layers.keys())
        stack.captured = captured

    def _recorded(self, call: LayerCall, key: Hashable, args: Sequence[Any]) -> Sequence[Tensor]:
        stack, outputs = self._stack, call.function.run(*args)
        assert stack is not None
        if not all(isinstance(output, Tensor) for output in outputs):
            self._abandon()
            return outputs
        stack.calls.append(call)
        stack.keys.append(key)
        if not torch.is_grad_enabled():
            stack.is_warm = True
        elif differentiable := [output for output in outputs if output.requires_grad]:
            # The compiler builds a layer's backward when that first runs, which it cannot do during a capture.
            differentiable[0].register_hook(lambda _: setattr(stack, "is_warm", True))
        return outputs

    def _abandon(self) -> None:
        """The rest of this pass runs without graphs, and the next one starts afresh."""
        if self._stack is not None:
            self.graphs.stacks.pop(self._key, None)  # its graphs last until this pass's backward has ended
            self.graphs.surprises += 1
        self._stack, self._is_recording = None, False


def _release(stack: _Stack) -> None:
    if stack.captured is not None:
        stack.captured.pool.finish()
        stack.captured = stack.latest_pass = None


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, of_pass: GraphedPass, stack: _Stack, index: int, layer: CapturedLayer, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        if any(layer.differentiable):
            ctx.of_pass, ctx.stack, ctx.index, ctx.call = of_pass, stack, index, layer.call
            ctx.random_state = torch.cuda.get_rng_state(of_pass.device)
            ctx.save_for_backward(*tensors)
        _stage(layer, tensors)
        layer.replay_forward()
        outputs = tuple(output.clone() for output in layer.outputs)
        ctx.mark_non_differentiable(*(each for each, is_ in zip(outputs, layer.differentiable, strict=True) if not is_))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *output_grads: Tensor) -> tuple[Tensor | None, ...]:
        stack, tensors = ctx.stack, ctx.saved_tensors
        if stack.latest_pass is not ctx.of_pass or ctx.index >= stack.intact:
            return None, None, None, None, *_recomputed(ctx, tensors, output_grads)
        stack.intact, layer = ctx.index, stack.captured.layers[ctx.of_pass.tokens][ctx.index]
        _stage(layer, tensors)
        for place, buffer in layer.output_grads.items():
            buffer.copy_(output_grads[place])
        if layer.call.balanced:
            stack.captured.aux_scale.copy_(layer.call.balanced[0].use_aux_scale())
        layer.replay_backward()
        return (
            None,
            None,
            None,
            None,
            *(None if grad is None else with_sharding(grad[0].clone(), grad[1]) for grad in layer.input_grads),
        )


def _stage(layer: CapturedLayer, tensors: Sequence[Tensor]) -> None:
    for place, buffer in layer.inputs.items():
        buffer.copy_(local_tensor(tensors[place]))


def _recomputed(ctx: Any, tensors: Sequence[Tensor], output_grads: Sequence[Tensor]) -> list[Tensor | None]:
    """Another forward, or an earlier backward, has overwritten this layer's activations, so it runs again."""
    device, leaves = ctx.of_pass.device, [each.detach().requires_grad_(each.requires_grad) for each in tensors]
    with torch.enable_grad(), torch.random.fork_rng([device], device_type="cuda"):
        torch.cuda.set_rng_state(ctx.random_state, device)
        outputs = ctx.call.run(ctx.of_pass.tokens, leaves)
    pairs = [(output, grad) for output, grad in zip(outputs, output_grads, strict=True) if output.requires_grad]
    return gradients(*zip(*pairs, strict=True), leaves)  # type: ignore[call-arg]
