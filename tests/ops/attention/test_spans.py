import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from moe_layer.ops.attention.spans import spans_of
from tests.ops.attention.oracle import positions_of, visible

ROWS = {
    "borders on and beside blocks": [[128, 127, 1, 384], [129, 511], [640]],
    "ragged": [[300, 1, 290], [591]],
    "shorter than a block": [[5, 1, 10]],
}
WINDOWS = [{}, {"window": 1}, {"window": 128}, {"window": 257}, {"window": 9999}, {"chunk": 7}, {"chunk": 300}]


@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_blocks_are_those_that_torch_finds_in_the_whole_mask(rows, window):
    whole = torch.stack([torch.block_diag(*(visible(length, **window) for length in row)) for row in rows])
    spans, (B, S, _) = spans_of(positions_of(rows), **window), whole.shape
    assert torch.equal(spans.dense_mask()[:, 0], whole)

    got, want = spans.block_mask(), create_block_mask(lambda b, h, q, k: whole[b, q, k], B, None, S, S, "cpu")
    for ours, theirs in zip(got.as_tuple()[:-1], want.as_tuple()[:-1], strict=True):
        if isinstance(ours, torch.Tensor):
            assert torch.equal(ours, theirs)
            assert ours.dtype == theirs.dtype
            assert ours.stride() == torch.empty(ours.shape).stride()
        else:
            assert ours == theirs


def test_long_rows_need_no_values_on_the_host_and_nothing_large():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            out = op(*args, **kwargs or {})
            sizes.extend(each.numel() for each in (out if isinstance(out, tuple) else [out]))
            return out

    positions = torch.empty(1, 32768, dtype=torch.long, device="meta")
    with Sizes():
        spans_of(positions, window=128)
    assert max(sizes) == 256 * 256
