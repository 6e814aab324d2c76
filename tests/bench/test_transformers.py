import json

import pytest

from moe_layer.cli import main


def test_the_swap_benchmark_checks_and_times_every_block(tmp_path):
    assert main(["bench", "swap", "--shrink=32", "--tokens=32", "--rounds=1", f"--json={tmp_path / 'out.json'}"]) == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [row["model"] for row in results if row["contender"] == "hf.swap"] == ["qwen3", "llama4"]
    assert all(row["ms"] > 0 and row["error"] < 0.02 for row in results)


@pytest.mark.slow
def test_the_host_memory_benchmark_round_trips_its_model(tmp_path, capsys):
    main(["bench", "host-memory", "--ranks=2", "--layers=1", f"--folder={tmp_path}"])
    assert "equal the source's" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
