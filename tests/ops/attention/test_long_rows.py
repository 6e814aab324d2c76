"""The Hopper kernels on one long document, with the heads that a rank has in the longest jobs."""

import pytest
import torch

from moe_layer import packed_attention
from tests.cases import large, needs_hopper
from tests.oracle import relative_error

pytestmark = [pytest.mark.gpu, needs_hopper, large]
LAST = 32  # queries, which alone get a gradient, so that dense scores stay small


def of_the_last_queries(q, k, v, sinks):
    q = q[0, :, -LAST:].float()
    k, v = (x[0].float().repeat_interleave(len(q) // x.shape[1], 0) for x in (k, v))
    keys = torch.arange(k.shape[1], device=k.device)
    scores = (q @ k.mT * q.shape[2] ** -0.5).masked_fill(keys > keys[-LAST:, None], -torch.inf)
    return torch.cat([scores, sinks.float()[:, None, None].expand(-1, LAST, 1)], 2).softmax(2)[..., :-1] @ v


@pytest.mark.parametrize(
    ("length", "heads", "key_heads", "width"),
    [(131072, 4, 1, 128), (262144, 2, 1, 128), (131072, 64, 8, 64)],
    ids=["qwen3 at cp 8", "qwen3 at cp 16", "gpt-oss unsplit"],
)
def test_the_last_queries_see_the_whole_document(length, heads, key_heads, width):
    shapes = [(1, length, count, width) for count in (heads, key_heads, key_heads)]
    q, k, v = (torch.randn(shape, device="cuda").bfloat16().transpose(1, 2).requires_grad_() for shape in shapes)
    sinks = (torch.randn(heads, device="cuda") + 10).bfloat16().requires_grad_()
    got = packed_attention(q, k, v, torch.arange(length, device="cuda"), sinks=sinks)[0, :, -LAST:]
    want, dout = of_the_last_queries(q, k, v, sinks), torch.randn_like(got)
    ours, theirs = ([out, *torch.autograd.grad(out, (q, k, v, sinks), dout.to(out.dtype))] for out in (got, want))
    errors = [relative_error(*pair) for pair in zip(ours, theirs, strict=True)]
    assert max(errors) < 0.02, errors
