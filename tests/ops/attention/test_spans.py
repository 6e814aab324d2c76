import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.utils._python_dispatch import TorchDispatchMode

from moe_layer.ops.attention.flex import block_mask
from moe_layer.ops.attention.spans import span_starts
from tests.ops.attention.oracle import positions_of, starts_of, visible

ROWS = {
    "borders on and beside blocks": [[128, 127, 1, 384], [129, 511], [640]],
    "ragged": [[300, 1, 290], [591]],
    "shorter than a block": [[5, 1, 10]],
}
PADDED = [[-130, 300, -210], [128, -256, 256], [-640], [127, -1, 511, -1]]
WINDOWS = [{}, {"window": 1}, {"window": 128}, {"window": 257}, {"window": 9999}, {"chunk": 7}, {"chunk": 300}]


@pytest.mark.parametrize("rows", ROWS.values(), ids=ROWS)
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_starts_are_the_first_keys_of_the_whole_mask(rows, window):
    got = span_starts(positions_of(rows), **window)
    assert got.dtype == torch.int32
    assert torch.equal(got, starts_of(rows, **window))


def test_a_document_may_begin_at_any_position():
    assert span_starts(torch.tensor([[5, 6, 7, 100, 101, 1, 1, 0, 1]])).tolist() == [[0, 0, 0, 3, 3, 5, 6, 7, 7]]


@pytest.mark.parametrize("rows", [*ROWS.values(), PADDED], ids=[*ROWS, "padded"])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_blocks_are_those_that_torch_finds_in_the_whole_mask(rows, window):
    whole = torch.stack([torch.block_diag(*(visible(length, **window) for length in row)) for row in rows])
    B, S, _ = whole.shape
    got = block_mask(starts_of(rows, **window))
    want = create_block_mask(lambda b, h, q, k: whole[b, q, k], B, None, S, S, "cpu")
    for kind in ("kv", "full_kv", "q", "full_q"):
        ours, theirs = ([getattr(mask, f"{kind}_{part}") for part in ("num_blocks", "indices")] for mask in (got, want))
        assert listed(*ours) == listed(*theirs)
        assert all(each.dtype == torch.int32 and each.stride() == torch.empty(each.shape).stride() for each in ours)


def listed(counts, indices):
    return {tuple(at): indices[tuple(at)][: counts[tuple(at)]].tolist() for at in counts.nonzero().tolist()}


def test_long_rows_need_no_values_on_the_host_and_nothing_large():
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs=None):
            out = op(*args, **kwargs or {})
            sizes.extend(each.numel() for each in (out if isinstance(out, tuple) else [out]))
            return out

    positions = torch.empty(1, 32768, dtype=torch.long, device="meta")
    with Sizes():
        block_mask(span_starts(positions, window=128))
    assert max(sizes) == 257 * 257
