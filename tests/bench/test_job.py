import json

import pytest

from moe_layer.cli import main
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    "settings", ["parallel.dispatch=counted", "parallel.dispatch=fixed", "lora=experts model.quantize=nf4"]
)
def test_one_rank_of_four_runs_the_trainers_loop_alone(settings, tmp_path):
    job = ["model=tiny", "train.device=cpu", "parallel.ep=4", "train.seq_len=32", "train.global_batch_size=8"]
    command = ["bench", "job", *job, *settings.split(), "--steps", "1", "--json", str(tmp_path / "job.json")]
    assert run_ranks(main, 1, command, init_group=False) == [0]
    results = json.loads((tmp_path / "job.json").read_text())
    speed = results["wires"]["no wire"]
    assert (results["version"], results["ranks"]) == (1, 4)
    assert speed["tokens_per_s_per_gpu"] * speed["time/step_ms"] / 1000 == pytest.approx(2 * 32, rel=1e-3)
