"""The Hopper kernels' indexing and barrier protocol, run on a model of the hardware."""

import pytest
import torch

from tests.cases import (
    Target,
    assert_adapter_matches_merged_weights,
    assert_matches_oracle,
    ids_with_group_sizes,
    make_inputs,
    needs_interpreter,
)
from tests.ops import test_fp8 as fp8
from tests.ops import test_grouped_gemm
from tests.ops.test_fused_experts import VARIANTS

pytest.importorskip("triton.language")

from moe_layer.kernels.gemm import runner
from moe_layer.kernels.gemm.plan import Tile
from moe_layer.kernels.runtime.launch import gpu_of
from moe_layer.ops import api, stored_experts
from tests.kernels import gluon_model, modelling
from tests.kernels.test_accumulating import assert_accumulates, every_chunk
from tests.kernels.test_tuning import use_where_legal
from tests.tiers import slow_but

pytestmark = [needs_interpreter, pytest.mark.filterwarnings("error:moe_layer uses its slower")]
TARGET = Target("hopper", "cpu", torch.float16)
TILES = {
    "cooperative": Tile(128, 256, 64, 4, 3, "cooperative", False, 2),
    "cooperative-tall-copied": Tile(256, 128, 64, 4, 2, "cooperative", True, 2),
    "pingpong": Tile(128, 128, 64, 4, 3, "pingpong", False, 2),
    "pingpong-short": Tile(64, 256, 64, 4, 2, "pingpong", False, 16),
}


@pytest.fixture(autouse=True, scope="module")
def _modelled_hopper():
    with modelling.gluon_on_the_interpreter() as patch:
        for module in (api, stored_experts):
            patch.setattr(module, "resolve_backend", lambda backend, device, dtype: backend)
            patch.setattr(module, "resolve_fp8_backend", lambda backend, device, dtype: backend)
        yield


@pytest.fixture(autouse=True)
def _every_barrier_is_retired():
    gluon_model.live_barriers.clear()
    yield
    assert not gluon_model.live_barriers


@pytest.mark.parametrize("tile", slow_but(TILES, "cooperative", "pingpong"))
def test_schedules_on_empty_short_and_long_groups(tile, monkeypatch):
    use_where_legal(TILES[tile], monkeypatch)
    ids = torch.cat([ids_with_group_sizes([0, 1, 64, 0, 200, 65]), torch.full((6, 1), -1)]).view(-1, 2)
    assert_matches_oracle(TARGET, make_inputs(TARGET, H=200, I=72, E=6, ids=ids))


@pytest.mark.parametrize("tile", slow_but(TILES, "cooperative", "pingpong"))
def test_weight_gradients_take_a_last_step_of_any_length_though_loads_overtake_it(tile, monkeypatch):
    use_where_legal(TILES[tile], monkeypatch)
    monkeypatch.setattr(gluon_model, "slow_loads", True)
    monkeypatch.setattr(runner, "gpu_of", lambda device: gpu_of(device)._replace(sms=1))
    ids = ids_with_group_sizes([128 + rows for rows in (16, 17, 32, 33, 48, 49)])
    assert_matches_oracle(TARGET, make_inputs(TARGET, H=16, I=16, E=6, ids=ids.view(-1, 1)))


@pytest.mark.parametrize("H", [7 * 64, 8 * 64])
@pytest.mark.slow
def test_a_product_that_outlasts_the_held_strips_and_the_unrolled_steps(H):
    assert_matches_oracle(TARGET, make_inputs(TARGET, 70, H, 136, 2, 1))


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name != "plain"])
def test_variants(variant):
    assert_matches_oracle(TARGET, make_inputs(TARGET, 40, 72, 136, 2, **VARIANTS[variant]))


@pytest.mark.parametrize(("variant", "rank"), [("plain", 3), ("llama4", 72)])
def test_adapters(variant, rank):
    assert_adapter_matches_merged_weights(TARGET, make_inputs(TARGET, 40, 72, 136, 2, **VARIANTS[variant]), rank)


@pytest.mark.parametrize("trained", ["x", "weights", "down_proj"])
def test_frozen_inputs(trained):
    inputs = make_inputs(TARGET, 9, 16, 16, 2)
    assert_matches_oracle(TARGET, {name: t if name == trained else t.detach() for name, t in inputs.items()})


@every_chunk
def test_summing_weight_gradients_over_chunks(chunk):
    assert_accumulates(TARGET, chunk)


def test_gather_and_scatter():
    test_grouped_gemm.test_indices_out_of_range_read_zeros_and_write_nothing(TARGET)


@pytest.mark.parametrize("variant", slow_but(fp8.VARIANTS, "llama4", "gpt-oss", "gemma4"))
def test_fp8(variant):
    ids = ids_with_group_sizes([0, 6, 130]).view(-1, fp8.VARIANTS[variant].get("K", 2))
    # A GPU's coarser sums would move some values across so low a limit, where the gradient jumps.
    inputs = make_inputs(TARGET, E=3, ids=ids, activation_limit=1.5, **fp8.VARIANTS[variant])
    fp8.assert_follows_the_arithmetic(TARGET, fp8.with_uneven_scales(inputs))
