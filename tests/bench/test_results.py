import csv
import json

import pytest

from moe_layer import cli
from moe_layer.bench.results import Results, Row, add_ratios, load_json, save_csv, save_json, table
from moe_layer.bench.timing import Kernel


@pytest.fixture
def results():
    def row(name, ms, **fields):
        return Row("work $\\load$", "T=1", name, name, name == "ours", ms=ms, **fields)

    rows = [
        row("floor", 2.0),
        row("ours", 3.0, kernel_ms=2.5, kernels=[Kernel("moe_up", 2.0, 2.5)], repeatable=True, rounds=[3.0]),
        row("ours", 3.3, routing="skewed"),
        row("ours", 3.6, scope="layer", notes=["a slower path"]),
        row("floor", 0.5, passes="forward"),
        row("ours", 1.0, passes="forward"),
        row("=peer()", None, status="failed", notes=["@crash", "twice"]),
    ]
    add_ratios(rows)
    return Results("moe-layer bench", {"device": "Card"}, rows)


def test_each_ratio_has_its_own_base(results):
    _, plain, skewed, layer, _, forward, failed = results.rows
    assert (plain.over_floor, plain.kernels_over_floor, plain.over_even, plain.over_block) == (1.5, 1.25, None, None)
    assert (skewed.over_even, layer.over_block, forward.over_floor) == pytest.approx((1.1, 1.2, 2))
    assert failed.over_floor is None


def test_the_table_shows_what_was_measured_and_why_the_rest_was_not(results):
    lines = [" ".join(line.split()) for line in table(results.rows, kernels=True).splitlines()]
    assert lines[1] == "ms /floor /even /block kernel ms /floor repeats"
    wanted = ["ours 3.000 1.500 2.500 1.250 yes", "ours (skewed) 3.300 1.650 1.100", "2.500 ms 2× moe_up"]
    assert {*wanted, "* ours (layer): a slower path", "* =peer(): failed: @crash"} < set(lines)


def test_json_keeps_everything(results, tmp_path):
    save_json(results, tmp_path / "a.json")
    assert load_json(tmp_path / "a.json") == results


def test_csv_holds_no_formula(results, tmp_path):
    save_csv(results, tmp_path / "a.csv")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert (rows[1]["device"], rows[1]["over_floor"], rows[1]["kept_mib"]) == ("Card", "1.5", "")
    assert (rows[-1]["label"], rows[-1]["notes"]) == ("'=peer()", "'@crash; twice")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda stored: "", "JSONDecodeError"),
        (lambda stored: "[]", "TypeError"),
        (lambda stored: json.dumps(stored | {"format": 2}), "format is 2"),
        (lambda stored: json.dumps(stored | {"rows": [{"kernels": []}]}), "workload"),
        (lambda stored: json.dumps(stored | {"rows": [stored["rows"][0] | {"ms": "fast"}]}), "ms"),
    ],
)
def test_another_file_is_refused_by_name(results, tmp_path, damage, message):
    path = tmp_path / "a.json"
    save_json(results, path)
    path.write_text(damage(json.loads(path.read_text())))
    with pytest.raises(ValueError, match=rf"a\.json does not hold .*{message}"):
        load_json(path)


def test_a_chart_is_drawn_from_saved_results(results, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    save_json(results, tmp_path / "a.json")
    assert cli.main(["bench", "--load", str(tmp_path / "a.json"), "--chart", str(tmp_path / "a.svg")]) == 0
    picture = (tmp_path / "a.svg").read_text()
    assert all(text in picture for text in ("work $\\load$", "1.50×  3.00 ms", "ours (layer)", "Card"))
    assert "peer" not in picture
    assert table(results.rows) in capsys.readouterr().out
