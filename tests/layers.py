"""Small layers for the tests of routing and balancing, on each backend that this machine can run."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from moe_layer import MoEConfig, MoELayer
from tests.cases import Target, needs_interpreter

CPU = Target("torch", "cpu", torch.float32)
_TORCH = pytest.param(CPU, id="torch")
_INTERPRETED = pytest.param(CPU._replace(backend="triton"), id="interpreter", marks=needs_interpreter)
_SLOWLY_INTERPRETED = pytest.param(*_INTERPRETED.values, id="interpreter", marks=[needs_interpreter, pytest.mark.slow])
ROUTER_ON_GPU = pytest.param(Target("auto", "cuda", torch.float32), id="gpu", marks=pytest.mark.gpu)
LAYER_ON_GPU = pytest.param(Target("auto", "cuda", torch.bfloat16), id="gpu", marks=pytest.mark.gpu)
every_router = pytest.mark.parametrize("target", [_TORCH, _INTERPRETED, ROUTER_ON_GPU])
every_layer = pytest.mark.parametrize("target", [_TORCH, _SLOWLY_INTERPRETED, LAYER_ON_GPU])

CHECKPOINTING = {
    "plain": lambda function, *inputs: function(*inputs),
    "checkpointed": lambda function, *inputs: checkpoint(function, *inputs, use_reentrant=False),
    "reentrant": lambda function, *inputs: checkpoint(function, *inputs, use_reentrant=True),
}
every_checkpointing = pytest.mark.parametrize("run", CHECKPOINTING.values(), ids=CHECKPOINTING)


def make_layer(target=CPU, E=8, K=2, **options):
    """Logits and pre-activations are of about unit size, and no bias is zero."""
    width = 128 if target.device == "cuda" else 16  # one shape, on the fast path
    config = MoEConfig(width, width, E, K, backend=target.backend, **options)
    layer = MoELayer(config, device=target.device, dtype=target.dtype)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=width**-0.5)
    return layer


def make_tokens(layer, *shape):
    like = layer.router.weight
    return torch.randn(*shape, layer.config.hidden_size, device=like.device, dtype=like.dtype, requires_grad=True)


def on_device(layer, values, dtype=torch.float32):
    return torch.as_tensor(values, dtype=dtype).to(layer.router.weight.device)
