"""The forward and the backward of a model's compiled layers as CUDA graphs, one pair for each layer and token count.

Weights are read where they lie. Whatever differs from pass to pass, as do the weights that FSDP2 gathers, is copied
into buffers that all graphs share, before forward and again before backward. Results are copied out at once, so the
graphs keep only their activations, and those of all token counts lie in the same memory.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from moe_layer.core.storage import unowned_view
from moe_layer.parallel.placement import local_tensor
from moe_layer.step.capture import GraphPool, Replay
from moe_layer.step.layer_call import LayerCall, Sharding, Staged, sharding_of, with_sharding


class CapturedLayer:
    """Its results are valid only until the next replay of any graph in the pool."""

    replay_forward: Replay
    replay_backward: Replay
    outputs: list[Tensor]
    differentiable: list[bool]
    input_grads: list[tuple[Tensor, Sharding | None] | None]  # one for each tensor among the arguments

    def __init__(self, call: LayerCall, tokens: int, buffers: "_Buffers") -> None:
        self.call, self._tokens, self._buffers = call, tokens, buffers
        arguments = [each for each in call.arguments if each is not None]
        staged = {place: each for place, each in enumerate(arguments) if isinstance(each, Staged)}
        self.inputs = {place: buffers.get(("input", place), each, tokens) for place, each in staged.items()}
        self.output_grads: dict[int, Tensor] = {}
        self._leaves: list[Tensor] = []
        self._edges: list[Any] = []

    def capture_forward(self, pool: GraphPool) -> None:
        self.replay_forward, outputs = pool.capture(self._forward)
        self.outputs = list(map(unowned_view, outputs))
        self.differentiable = [output.requires_grad for output in outputs]

    def capture_backward(self, pool: GraphPool, aux_scale: Tensor) -> None:
        for place, output in enumerate(self.outputs):
            if self.differentiable[place]:
                self.output_grads[place] = self._buffers.like(("gradient", place), output)
        self.replay_backward, grads = pool.capture(lambda: self._backward(aux_scale))
        self.input_grads = [
            None if grad is None else (unowned_view(local_tensor(grad)), sharding_of(grad)) for grad in grads
        ]

    def _forward(self) -> Sequence[Tensor]:
        """On aliases of the weights, so that no hook of theirs fires and no gradient of theirs is touched."""
        self._leaves = []
        for place, each in enumerate(each for each in self.call.arguments if each is not None):
            if isinstance(each, Staged):
                alias = with_sharding(self.inputs[place].data, each.sharding)
            else:
                alias = with_sharding(local_tensor(each).data, sharding_of(each))
            self._leaves.append(alias.requires_grad_(each.requires_grad))
        outputs = self.call.run(self._tokens, self._leaves)
        self._edges = [get_gradient_edge(output) for output in outputs if output.requires_grad]
        return outputs

    def _backward(self, aux_scale: Tensor) -> list[Tensor | None]:
        for state in self.call.balanced:
            state.offer_aux_scale(aux_scale)
        edges, self._edges = self._edges, []
        try:
            return gradients(edges, list(self.output_grads.values()), self._leaves)
        finally:
            for state in self.call.balanced:
                state.forget_aux_scale()


class CapturedStack:
    """All layers' graphs, for the token counts that have been captured so far."""

    def __init__(self, calls: Sequence[LayerCall], device: torch.device, pool: GraphPool) -> None:
        self.pool, self._calls, self._buffers = pool, calls, _Buffers(device)
        self.layers: dict[int, list[CapturedLayer]] = {}  # by the number of tokens
        self.aux_scale = torch.ones((), dtype=torch.float32, device=device)

    def capture(self, token_counts: Iterable[int]) -> None:
        """The largest comes first, and no larger one may follow later, so that the others fit into its memory."""
        with self.pool.growing():
            for tokens in sorted(token_counts, reverse=True):
                layers = [CapturedLayer(call, tokens, self._buffers) for call in self._calls]
                for layer in layers:
                    layer.capture_forward(self.pool)
                for layer in reversed(layers):
                    if any(layer.differentiable):
                        layer.capture_backward(self.pool, self.aux_scale)
                self.layers[tokens] = layers


class _Buffers:
    """Flat tensors outside the pool, of which each graph uses as much as it needs."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._flat: dict[Hashable, Tensor] = {}

    def get(self, role: Hashable, staged: Staged, tokens: int) -> Tensor:
        shape, key = staged.shape_for(tokens), (role, staged.dtype)
        if key not in self._flat or len(self._flat[key]) < shape.numel():
            self._flat[key] = torch.zeros(shape.numel(), dtype=staged.dtype, device=self._device)
        return self._flat[key][: shape.numel()].view(shape)

    def like(self, role: Hashable, tensor: Tensor) -> Tensor:
        return self.get(role, Staged(tuple(tensor.shape), tensor.dtype, False), 0)


def gradients(outputs: Sequence[Any], output_grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """One for each of the `inputs`, or None if it needs none."""
    wanted = [each for each in inputs if each.requires_grad]
    with torch.autocast(output_grads[0].device.type, enabled=False):
        grads = iter(torch.autograd.grad(outputs, wanted, output_grads, allow_unused=True))
    return [next(grads) if each.requires_grad else None for each in inputs]
