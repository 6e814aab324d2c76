import json

import pytest
import torch

from moe_layer.bench.mirror import MirrorSlots
from moe_layer.cli import main
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.dispatch=counted",
        "parallel.dispatch=fixed",
        "lora=experts model.quantize=nf4",
        "parallel.dispatch=fixed --through loop",
        "parallel.dispatch=fixed --through trainer",
        "--through trl --document-tokens 0",
    ],
)
def test_one_rank_of_four_runs_alone_through_each_interface(settings, tmp_path):
    job = ["model=tiny", "train.device=cpu", "parallel.ep=4", "train.seq_len=32", "train.global_batch_size=8"]
    command = ["bench", "job", *job, *settings.split(), "--steps", "1", "--json", str(tmp_path / "job.json")]
    assert run_ranks(main, 1, command, init_group=False) == [0]
    results = json.loads((tmp_path / "job.json").read_text())
    speed = results["wires"]["no wire"]
    assert (results["version"], results["ranks"]) == (1, 4)
    assert speed["tokens_per_s_per_gpu"] * speed["time/step_ms"] / 1000 == pytest.approx(2 * 32, rel=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_no_wire_a_gather_still_writes_every_ranks_rows(device):
    rows = torch.randn(67, 40, device=device, dtype=torch.bfloat16)
    assert torch.equal(MirrorSlots(4, experts=8, top_k=2).gather(rows)(), rows.repeat(4, 1))
