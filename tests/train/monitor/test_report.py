import json

import numpy as np
import pytest
from matplotlib.image import imread

from moe_layer.cli import main
from moe_layer.train.monitor import heat_map, plots
from moe_layer.train.monitor.history import read_run
from moe_layer.train.monitor.panels import SECTIONS
from tests.train.monitor.job import lines, train


def rewrite(run_dir, records):
    run_dir.mkdir(exist_ok=True)
    (run_dir / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return run_dir


def drawn(*run_dirs):
    figure = plots.draw_report([read_run(run_dir / "metrics.jsonl", run_dir.name) for run_dir in run_dirs])
    return {axes.get_title(): axes for axes in figure.axes if axes.get_title()}


def test_every_panel_is_drawn_from_the_logged_values(tmp_path):
    of_several_gpus = {"mfu": 0.4, "comm/dispatch_bytes": 9, "comm/rank_imbalance": 1.3, "layer_rank_imbalance": [1, 2]}
    moves = {"rebalance/experts_moved": 4, "rebalance/before": 1.5, "rebalance/after": 1.1, "time/rebalance_ms": 3}
    records = [
        record | of_several_gpus | (moves if record["step"] == 2 else {}) for record in lines(train(tmp_path, 4))
    ]
    panels = drawn(rewrite(tmp_path, records))
    assert [title.removesuffix(", step 4") for title in panels] == [p.title for row in SECTIONS.values() for p in row]
    training, held_out = panels["Loss"].lines
    assert training.get_xydata().tolist() == [[record["step"], record["loss"]] for record in records]
    assert held_out.get_xydata().tolist() == [[2, 12], [4, 14]]
    assert [line.get_ydata().tolist() for line in panels["Held-out loss by source"].lines] == [[3, 5], [2, 2]]
    assert panels["Experts moved"].lines[0].get_xydata().tolist() == [[2, 4]]
    by_layer = [line.get_ydata() for line in panels["Imbalance (busiest / mean)"].lines]
    assert np.transpose(by_layer).tolist() == [record["layer_imbalance"] for record in records]
    loads = np.array(records[-1]["expert_load"])
    assert np.allclose(2 ** panels["Expert load / mean, step 4"].images[0].get_array(), loads / loads.mean())


def test_panels_with_nothing_to_show_are_left_out(tmp_path):
    assert not {"MFU", "Dispatch time (ms)", "Experts moved"} & drawn(train(tmp_path, 1)).keys()


def test_the_command_draws_a_run_that_is_still_going_or_has_diverged(tmp_path, capsys):
    rewrite(tmp_path, [{"step": 1, "loss": None, "time/step_ms": 3, "layer_entropy": [None, 1]}])
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 2, "lo')
    assert main(["report", str(tmp_path)]) == 0
    assert capsys.readouterr().out == f"{tmp_path / 'report.png'}\n"
    assert imread(tmp_path / "report.png").std() > 0


def test_runs_are_compared_under_their_own_names(tmp_path):
    names = ["_lr=$\\bad{$/run", "other/run"]
    for name, loss in zip(names, (1, 2), strict=True):
        (tmp_path / name).parent.mkdir()
        rewrite(tmp_path / name, [{"step": 1, "loss": loss, "expert_load": [[1, 2]]}])
    main(["report", *(str(tmp_path / name) for name in names), "-o", str(tmp_path / "out/both.svg")])
    picture = (tmp_path / "out/both.svg").read_text()
    assert all(picture.count(f"<!-- {name} -->") == 2 for name in names)  # in the legend, and over its heat map


def test_a_sweep_is_compared_in_a_table_with_the_best_run_first(tmp_path, capsys):
    for name, rate, loss in (("a", 0.1, None), ("b", 0.01, 3.0), ("c", 0.001, 2.0)):
        steps = [{"step": 1, "loss": 5.0}, {"step": 2, "loss": loss, "eval_loss": loss, "source_eval_loss/web": loss}]
        settings = {"optimizer": {"lr": rate, "eps": 1}, "run": {"dir": name}}
        (rewrite(tmp_path / name, steps) / "config.yaml").write_text(json.dumps(settings))
    rewrite(tmp_path / "waiting", [])
    assert main(["report", str(tmp_path)]) == 0
    output = capsys.readouterr()
    assert [line.split() for line in output.out.splitlines()[1:]] == [
        ["c", "2", "3.5000", "2.0000", "optimizer.lr=0.001"],
        ["b", "2", "4.0000", "3.0000", "optimizer.lr=0.01"],
        ["a", "2", "nan", "nan", "optimizer.lr=0.1"],
        [str(tmp_path / "report.png")],
    ]
    assert "waiting holds no steps yet" in output.err
    assert len(drawn(tmp_path / "b", tmp_path / "c")["Held-out loss by source: web"].lines) == 2


def test_a_long_run_is_averaged_in_bins(tmp_path):
    rewrite(tmp_path, [{"step": step, "loss": 2 * step} for step in range(1, 3001)])
    assert drawn(tmp_path)["Loss"].lines[0].get_xydata().tolist() == [[step, 2 * step] for step in range(2, 3000, 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "metrics.jsonl does not exist"),
        ("", "holds no steps"),
        ('{"step": 1, "loss": 1}\noops\n', "metrics.jsonl, line 2"),
        ('{"step": 1, "loss": "low"}\n', "not a number"),
        ('{"step": 1, "format_version": 2}\n', "newer moe_layer"),
    ],
)
def test_a_run_that_cannot_be_drawn_says_why(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "metrics.jsonl").write_text(content)
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path)])
    assert message in capsys.readouterr().err


def test_the_heat_map_is_red_for_a_busy_expert_and_blue_for_a_dead_one():
    picture = heat_map.pixels([[9, 0, 3, 0], [5, 5, 5, 5]]).astype(int)
    redness = (picture[..., 0] - picture[..., 2])[::128, ::128]
    assert (np.sign(redness) * (abs(redness) > 10)).tolist() == [[1, -1, 0, -1], [0, 0, 0, 0]]
