"""The stand-ins for transformers' functions, where the kernels could differ from their torch twins."""

import functools
from types import SimpleNamespace

import torch

from moe_layer.hf.fast import mixers
from moe_layer.ops.recurrent.convolution import causal_convolution
from tests.ops.recurrent.cases import positions_of


def test_the_convolution_kernel_sees_into_the_previous_ranks_run(monkeypatch):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    monkeypatch.setattr(mixers, "causal_convolution", functools.partial(causal_convolution, backend="triton"))
    x, weight = torch.randn(2, 16, 8, device=device), torch.randn(8, 4, device=device)
    positions = positions_of([16, 7, 9], 2, device)
    second = SimpleNamespace(size=2, rank=1, preceding=lambda _, reach: x[:, 8 - reach : 8])
    got = mixers._convolution_of_run(second, x[:, 8:], weight, None, positions, silu=True)
    torch.testing.assert_close(got, causal_convolution(x, weight, None, positions, silu=True, backend="torch")[:, 8:])
