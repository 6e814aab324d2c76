"""A kind of attention layer, and its check against the oracle."""

from dataclasses import dataclass, field

import torch
from torch.utils.checkpoint import checkpoint

from moe_layer.ops.attention import softmax
from tests.ops.attention import oracle
from tests.oracle import relative_error


@dataclass
class Case:
    heads: tuple = (4, 2)
    widths: tuple = (64, 64)  # of keys and of values
    sinks: bool = False
    softcap: float | None = None
    window: dict = field(default_factory=dict)

    def inputs(self, rows, dtype, device="cpu"):
        (heads, shared), (D, Dv) = self.heads, self.widths
        shapes = [(len(rows), sum(map(abs, rows[0])), *last) for last in ((heads, D), (shared, D), (shared, Dv))]
        tensors = [torch.randn(shape, dtype=dtype, device=device).transpose(1, 2) for shape in shapes]
        tensors += [torch.randn(heads, dtype=dtype, device=device) + 2] if self.sinks else []
        return [tensor.requires_grad_() for tensor in tensors]

    def ours(self, starts, query, key, value, sinks=None, dropout=0.0):
        return softmax.attend(query, key, value, starts, scale=0.1, sinks=sinks, softcap=self.softcap, dropout=dropout)

    def starts(self, rows, device="cpu"):
        return oracle.starts_of(rows, device, **self.window)

    def exact(self, rows, query, key, value, sinks=None):
        return oracle.attention(query, key, value, rows, scale=0.1, sinks=sinks, softcap=self.softcap, **self.window)

    def error(self, rows, inputs, grad, got):
        want = with_gradients(self.exact(rows, *inputs), inputs, grad)
        return max(relative_error(*pair) for pair in zip(got, want, strict=True))

    def check(self, rows, dtype, tolerance, device="cpu", wrap=lambda function: function):
        inputs = self.inputs(rows, dtype, device)
        out = wrap(self.ours)(self.starts(rows, device), *inputs)
        grad = torch.randn_like(out)
        assert out.dtype == dtype
        got = with_gradients(out, inputs, grad)
        assert self.error(rows, inputs, grad, got) < tolerance
        assert not any(each.transpose(1, 2)[oracle.padding_of(rows, device)].any() for each in got[:4])


def with_gradients(out, inputs, grad):
    return out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))


def in_a_recomputed_layer(function, backend="inductor"):
    compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=backend)
    return lambda *inputs: checkpoint(compiled, *inputs, use_reentrant=False, preserve_rng_state=False)


def with_any_length(function, backend="inductor"):
    """Compiled once: a second compilation raises."""
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend=backend)

    def call(starts, *inputs):
        torch._dynamo.mark_dynamic(starts, 1)
        for tensor in inputs[:3]:
            torch._dynamo.mark_dynamic(tensor, 2)
        with torch._dynamo.config.patch(error_on_recompile=True):
            return compiled(starts, *inputs)

    return call
