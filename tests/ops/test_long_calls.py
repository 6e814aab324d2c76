"""A long sequence goes through the experts in chunks, with the same results and with scratch for one chunk."""

import pytest
import torch

from moe_layer import fused_experts
from moe_layer.core import long_calls
from moe_layer.kernels.experts import ExpertsPass
from tests.cases import (
    Target,
    assert_adapter_matches_merged_weights,
    assert_close,
    assert_matches_oracle,
    every_kernel,
    large,
    make_inputs,
    needs_hopper,
    output_and_gradients,
)
from tests.ops.test_fused_experts import VARIANTS
from tests.tiers import slow_but


@pytest.fixture
def rows_of_passes(monkeypatch):
    rows, start = [], ExpertsPass.__init__
    monkeypatch.setattr(ExpertsPass, "__init__", lambda self, *args: (start(self, *args), rows.append(self.R))[0])
    return rows


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr(long_calls, "MOST_TOKENS_AT_ONCE", 16)
    monkeypatch.setattr(long_calls, "_CHUNK_TOKENS", 8)


@every_kernel
@pytest.mark.parametrize("variant", slow_but(["plain", "llama4", "gpt-oss", "pre_mul-bias"], "gpt-oss"))
def test_chunks_match_the_oracle(target, variant, short_limit, rows_of_passes):
    inputs = make_inputs(target, 23, 64, 64, 2, **VARIANTS[variant])
    assert_matches_oracle(target, inputs)
    top_k = inputs["expert_ids"].shape[1]
    assert rows_of_passes == [7 * top_k, 8 * top_k, 8 * top_k] * 2


@every_kernel
def test_adapters_add_up_over_the_chunks(target, short_limit):
    assert_adapter_matches_merged_weights(target, make_inputs(target, 17, 64, 64, 2, **VARIANTS["gpt-oss"]), 3)


@pytest.mark.slow
@every_kernel
def test_a_call_with_a_bound_on_its_pairs_stays_whole(target, short_limit, rows_of_passes):
    ids = torch.stack([torch.arange(23) % 2, torch.full((23,), -1)], 1)
    assert_matches_oracle(target, make_inputs(target, H=64, I=64, E=2, ids=ids), max_pairs=23)
    assert rows_of_passes == [23, 23]


@pytest.mark.gpu
@needs_hopper
@large
def test_gpt_oss_at_131072_tokens_matches_its_first_and_last_tokens_alone():
    """Its pre-activation has more than 2**31 elements. A call that keeps coming back may also be recorded."""
    target = Target("hopper", "cuda", torch.bfloat16)
    inputs = make_inputs(target, 131072, 2880, 2880, 32, 4, **VARIANTS["gpt-oss"])
    ends, by_token = torch.arange(-4096, 4096, device="cuda"), ("x", "expert_ids", "weights")
    dy = torch.zeros_like(inputs["x"]).index_put_((ends,), torch.randn_like(inputs["x"][ends]))
    few = {name: inputs[name][ends] for name in by_token}
    want = output_and_gradients(fused_experts, inputs | few, dy[ends])
    for _ in range(6):
        got = output_and_gradients(fused_experts, inputs, dy)
        assert_close(got | {name: got[name][ends] for name in ("y", "x", "weights")}, want, target.tolerance)
