"""The attention kernels compile once for all lengths, fit shared memory, and keep their products asynchronous."""

import pytest

from tests.kernels.test_compiling import compiled_kernels
from tests.tiers import slow_but

# Query heads, key heads, the widths of keys and of values, and a soft cap, with which come sinks.
CASES = ["32 4 128 128", "64 8 64 64 30", "16 2 256 256 30", "4 4 192 128", "6 1 40 72"]


@pytest.mark.parametrize("case", slow_but(CASES, CASES[0]))
def test_the_kernels(case):
    assert compiled_kernels(case, "attention_cases") >= {"moe_attention", "moe_attention_dq", "moe_attention_dkv"}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["16 2 512 512", "6 2 264 320 30"])
def test_the_kernels_of_the_widest_heads(case):
    assert compiled_kernels(case, "attention_cases") >= {"moe_attention", "moe_attention_scores"}
