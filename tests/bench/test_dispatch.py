import json
import math

import pytest

from moe_layer.bench.suites.dispatch import MirrorWire, print_projection
from moe_layer.bench.workloads import PRESETS
from moe_layer.cli import main

QUICK = ["bench", "dispatch", "--backend", "torch", "--rounds", "1", "--steps", "1"]


def test_it_reports_the_rows_that_uniform_routing_predicts(tmp_path, capsys):
    assert main([*QUICK, "--workload", "2048x128x8x128x8", "--json", str(tmp_path / "results.json")]) == 0
    results = json.loads((tmp_path / "results.json").read_text())
    assert [sent["ep"] for sent in results["traffic"]] == [2, 4, 8]
    for sent in results["traffic"]:
        visits_a_rank = 1 - math.comb(128 - 128 // sent["ep"], 8) / math.comb(128, 8)
        assert sent["rows"] == pytest.approx(2048 * (sent["ep"] - 1) * visits_a_rank, rel=0.05)
        assert sent["bytes"] < sent["bytes_at_a_row_per_pair"]
    assert f"ratio {results['share']['ratio']:.2f}" in capsys.readouterr().out


def test_a_wrong_result_fails_the_run(monkeypatch, capsys):
    monkeypatch.setattr(MirrorWire, "exchange", lambda self, rows, *_: lambda: rows.roll(1, 1))
    assert main([*QUICK, "--workload", "tiny"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize("ep", ["1", "3"])
def test_a_bad_ep_is_one_line(ep, capsys):
    with pytest.raises(SystemExit):
        main([*QUICK, "--ep", ep])
    assert "--ep must be" in capsys.readouterr().err


def test_the_projection_adds_up(capsys):
    print_projection(PRESETS["qwen3-16k"], 7.0, 1_260_000_000)
    printed = capsys.readouterr().out
    assert "| 8 | 7.0 | 4.0 | 0.0 | 11.0 | 11.0 |" in printed
    assert "| 64 | 7.0 | 4.0 | 13.2 | 13.2 | 24.2 |" in printed  # 7/8 of 604 MB at 40 GB/s
