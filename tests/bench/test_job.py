import json
import os

import pytest
import torch

from moe_layer import MoEConfig, MoELayer, parallelize
from moe_layer.bench.forced_routing import SKEWED, route_evenly, skew_routing
from moe_layer.bench.link_rates import link_seconds
from moe_layer.bench.lone_rank import lone_world
from moe_layer.bench.mirror import MirrorContext, MirrorSlots, mirror_peers
from moe_layer.bench.suites import job as job_suite
from moe_layer.cli import main
from tests.ranks import run_ranks
from tests.spies import before

CPU = torch.device("cpu")


def alone(command):
    del os.environ["RANK"], os.environ["WORLD_SIZE"]
    return main(command)


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.dispatch=counted",
        "parallel.dispatch=fixed --routing skewed",
        "lora=experts model.quantize=nf4",
        "parallel.dispatch=fixed --through loop",
        "parallel.dispatch=fixed --through trainer",
        "--through trl --document-tokens 0",
    ],
)
def test_one_rank_of_four_runs_alone_through_each_interface(settings, tmp_path):
    job = ["model=tiny", "train.device=cpu", "parallel.ep=4", "train.seq_len=32", "train.global_batch_size=8"]
    command = ["bench", "job", *job, *settings.split(), "--steps", "1", "--json", str(tmp_path / "job.json")]
    assert run_ranks(alone, 1, command, init_group=False) == [0]
    results = json.loads((tmp_path / "job.json").read_text())
    speed = results["wires"]["no wire"]
    assert (results["version"], results["ranks"]) == (1, 4)
    assert speed["tokens_per_s_per_gpu"] * speed["time/step_ms"] / 1000 == pytest.approx(2 * 32, rel=1e-3)


def flops_and_tokens_of_a_step(settings):
    """Of rank 0, as its records have them."""
    records = []
    before(job_suite, "_speed", records.extend)
    job = ["model=tiny", "train.device=cpu", "parallel.ep=4", "train.seq_len=256", "--document-tokens", "0"]
    assert alone(["bench", "job", *job, *settings.split(), "--steps", "1"]) == 0
    seconds = records[0]["time/step_ms"] / 1000
    return [records[0][name] * seconds for name in ("tflops_per_gpu", "tokens_per_s_per_gpu")]


@pytest.mark.parametrize("through", ["train", pytest.param("loop", marks=pytest.mark.slow)])
def test_a_rank_that_has_a_quarter_of_a_sequence_counts_a_quarter_of_its_work(through):
    whole, split = (
        run_ranks(flops_and_tokens_of_a_step, 1, f"{settings} --through {through}", init_group=False)[0]
        for settings in ("train.global_batch_size=4", "train.global_batch_size=1 --short-warm-up")
    )
    assert whole[1] == pytest.approx(256, rel=1e-3)
    assert split == pytest.approx([each / 4 for each in whole], rel=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_no_wire_a_gather_still_writes_every_ranks_rows(device):
    rows = torch.randn(67, 40, device=device, dtype=torch.bfloat16)
    assert torch.equal(MirrorSlots(4, experts=8, top_k=2).gather(rows)(), rows.repeat(4, 1))


@pytest.mark.gpu
def test_the_modelled_link_carries_the_gradient_of_a_sum():
    from moe_layer.bench.link import ModelledLink

    slots = torch.tensor(3.0, device="cuda").expand(8, 5)
    assert torch.equal(MirrorContext(ModelledLink(slots.device)).swap(slots)(), slots)


def test_under_torchrun_it_runs_the_real_ranks(tmp_path):
    job = ["model=tiny", "train.device=cpu", "parallel.ep=2", "train.seq_len=32", "train.global_batch_size=4"]
    command = ["bench", "job", *job, "--steps", "1", "--json", str(tmp_path / "job.json")]
    assert run_ranks(main, 2, command, init_group=False) == [0, 0]
    (speed,) = (wires := json.loads((tmp_path / "job.json").read_text())["wires"]).values()
    assert list(wires) == ["real wire"]
    assert speed["comm/exposed_ms"] > 0


def load_of_rank_0(is_alone):
    with lone_world(8, CPU):
        layer = parallelize(MoELayer(MoEConfig(8, 8, 128, 8)), ep_size=8, dispatch="fixed")
        route_evenly(layer, 4096, CPU)
        mirror_peers(layer, CPU, None, load=SKEWED if is_alone else 1)
        if not is_alone:
            skew_routing(layer, 8, SKEWED)
        ids = layer.experts.drawn_ids
        ids = layer.dispatcher.exchange.wire.gather(ids)() if is_alone else ids
        return 8 * ((ids >= 0) & (ids < 16)).float().mean().item()


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_skewed_routing_crowds_rank_0(is_alone):
    assert run_ranks(load_of_rank_0, 1, is_alone, init_group=False) == [pytest.approx(SKEWED, abs=0.05)]


@pytest.mark.parametrize(("mib", "rate"), [(32, 234), (128, 299), (512, 335), (4096, 335)])
def test_the_link_has_the_published_rates_and_a_latency(mib, rate):
    sent = mib * 2**20 * 7 // 8
    assert sent / link_seconds("all-gather", sent) == pytest.approx(rate * 1e9)
    assert 1e-5 < link_seconds("all-to-all", 1) < 1e-4
