"""Forward and backward of a module of experts on the block suite's inputs, for the LoRA and FP8 suites."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moe_layer.bench.inputs import Inputs
from moe_layer.nn.config import MoEConfig
from moe_layer.nn.layer import MoELayer

Results = list[Tensor]  # the output, then the gradients of x, of the routing weights and of what trains


def on_shared_weights(experts: nn.Module, inputs: Inputs) -> None:
    experts.load_state_dict({key: nn.Parameter(w.detach()) for key, w in inputs.experts.items()}, assign=True)


def layer_on(inputs: Inputs, config: MoEConfig) -> MoELayer:
    """Only its experts have weights."""
    layer = MoELayer(config, device="meta")
    on_shared_weights(layer.experts, inputs)
    return layer


def step_of(inputs: Inputs, experts: nn.Module, *routing: Any) -> Callable[[], Results]:
    leaves = [inputs.x, inputs.weights, *(parameter for parameter in experts.parameters() if parameter.requires_grad)]
    return functools.partial(differentiate, functools.partial(experts, inputs.x, *routing), leaves, inputs.grad_output)


def differentiate(forward: Callable[[], Tensor], leaves: list[Tensor], grad_output: Tensor) -> Results:
    y = forward()
    return [y.detach(), *torch.autograd.grad(y, leaves, grad_output.to(y.dtype))]


def relative_errors(got: Results, want: Results) -> Tensor:
    return torch.stack([(a - b).norm() / b.norm() for a, b in zip(got, want, strict=True)])
