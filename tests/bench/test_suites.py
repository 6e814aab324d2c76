import argparse
import dataclasses

import pytest
import torch

from moe_layer import cli
from moe_layer.bench import peers
from moe_layer.bench.baselines import CONTENDERS
from moe_layer.bench.cases import Case, Search
from moe_layer.bench.inputs import make_inputs
from moe_layer.bench.results import load_json
from moe_layer.bench.session import Session
from moe_layer.bench.suites import block, loss
from moe_layer.bench.workloads import PRESETS, BlockWorkload, find_workload

CPU = torch.device("cpu")


def small(style, dtype=torch.float32):
    return BlockWorkload("small", 48, 32, 16, 8, 1 if style == "llama4" else 2, style, dtype)


def errors_of(case):
    return Session(case.device).prepare(case, Search()).errors


@pytest.mark.parametrize("style", ["plain", "llama4", "gpt-oss"])
@pytest.mark.parametrize("scope", ["block", "layer"])
@pytest.mark.parametrize("name", ["torch", "transformers"])
def test_contenders_compute_what_is_expected(style, scope, name):
    case = Case(small(style), CONTENDERS[name], CPU, scope, "skewed")
    if obstacle := case.obstacle():
        pytest.skip(obstacle)
    errors = errors_of(case)
    assert {"output", "d x", "d gate_up_proj", "d down_proj"} < set(errors)
    assert max(errors.values()) < 2e-6


@pytest.mark.parametrize("style", ["plain", "llama4", "gpt-oss"])
def test_the_grouped_mm_block_computes_what_is_expected(style, monkeypatch):
    monkeypatch.setattr(peers, "compile_alone", lambda function: function)
    assert max(errors_of(Case(small(style), CONTENDERS["compiled"], CPU)).values()) < 2e-6


@pytest.mark.parametrize("name", ["ours", "eager", "torch"])
def test_losses_compute_what_is_expected(name):
    case = Case(loss.LossWorkload("small", (1100, 8, 50), torch.float32), loss.CONTENDERS[name], CPU)
    if obstacle := case.obstacle():
        pytest.skip(obstacle)
    errors = errors_of(case)
    assert list(errors) == ["loss", "d hidden", "d weight"]
    assert max(errors.values()) < 2e-6


@pytest.mark.parametrize(
    "case",
    [
        Case(small("plain"), CONTENDERS["floor"], CPU),
        Case(loss.LossWorkload("small", (12, 8, 50), torch.float32), loss.CONTENDERS["floor"], CPU),
    ],
    ids=["block", "loss"],
)
def test_the_floor_does_the_workloads_flops(case):
    from torch.utils.flop_counter import FlopCounterMode

    trial = case.contender.build(case, Search())
    with FlopCounterMode(display=False) as forward:
        output = trial.forward()
    with FlopCounterMode(display=False) as backward:
        trial.backward(output)
    assert (forward.get_total_flops(), backward.get_total_flops() / 2) == (case.workload.forward_flops,) * 2


@pytest.mark.parametrize(("E", "K"), [(128, 8), (16, 1), (8, 2)])
@pytest.mark.parametrize(("routing", "low", "high"), [("even", 1, 1.5), ("skewed", 2.95, 3.05)])
def test_the_busiest_expert_and_a_choice_that_rounding_cannot_move(E, K, routing, low, high):
    inputs = make_inputs(BlockWorkload("sized", 2048, 256, 1, E, K), routing, CPU)
    assert low <= inputs.expert_ids.flatten().bincount().max() / (2048 * K / E) <= high
    rounded = (inputs.x.float() @ inputs.router["weight"].float().T).bfloat16().topk(K).indices
    assert torch.equal(rounded.sort().values, inputs.expert_ids.sort().values)


def test_workloads_by_name_by_shape_and_by_token_count():
    assert find_workload("mixtral-8x7b", torch.bfloat16) == PRESETS["mixtral-8x7b"]
    assert find_workload("9x8x7x6x5", torch.float16) == BlockWorkload("9x8x7x6x5", 9, 8, 7, 6, 5, dtype=torch.float16)
    shorter = dataclasses.replace(PRESETS["gpt-oss-20b"], name="gpt-oss-20b@64", tokens=64)
    assert find_workload("gpt-oss-20b", torch.bfloat16, 64) == shorter


@pytest.fixture
def cases_for(monkeypatch):
    monkeypatch.setattr(block.command, "run", lambda args, cases, *_: cases)
    parser = argparse.ArgumentParser()
    block.add_arguments(parser)
    return lambda arguments: block.run(parser.parse_args(arguments.split()))


def test_only_whole_layers_run_as_layers_and_nothing_runs_twice(cases_for):
    cases = cases_for("--workloads tiny tiny --contenders liger triton --scope block layer")
    names = [(case.contender.name, case.scope) for case in cases]
    assert names == [("floor", "block"), ("liger", "block"), ("triton", "block"), ("triton", "layer")]


def test_a_contenders_variants_run_next_to_each_other(cases_for):
    cases = cases_for("--workloads tiny --contenders triton transformers --scope block layer --routing even skewed")
    assert [case.contender.name for case in cases] == ["floor", *4 * ["triton"], *4 * ["transformers"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--workloads qwen", "TxHxIxExK, or one of qwen3-16k"),
        ("--workloads 8x8x8x8", "got '8x8x8x8'"),
        ("--workloads 0x8x8x8x1", "positive sizes"),
        ("--workloads 8x8x8x2x3", "top_k must be at most"),
        ("loss --workloads 8x8", "TxHxV"),
        ("--tokens 0", "--tokens must be positive"),
        ("--rounds 0", "--rounds must be"),
        ("--timeout nan", "--timeout must be"),
        ("--json missing/a.json", "--json must be a file in a folder that exists"),
        ("--json a --csv a", "--csv must be a file that no other option names"),
        ("--load a --csv a", "--csv must be a file that no other option names"),
        ("--chart a.txt", "--chart must be a .png"),
        ("--load a.json", "No such file"),
    ],
)
def test_bad_options_stop_it_before_it_measures(arguments, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        cli.main(["bench", *arguments.split()])
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_block_suite_from_the_command_line(tmp_path, capsys):
    arguments = "--workloads 32x16x16x4x2 --dtype bf16 --contenders torch compiled sonic --rounds 2 --steps 1"
    arguments += " --passes both backward --routing even skewed --scope block layer"
    files = [word for kind in ("json", "csv") for word in (f"--{kind}", str(tmp_path / kind))]
    assert cli.main(["bench", *arguments.split(), *files, "--timeout", "500"]) == 0
    rows = load_json(tmp_path / "json").rows
    assert len(rows) == 18 == len((tmp_path / "csv").read_text().splitlines()) - 1
    assert {row.status for row in rows if row.contender != "sonic"} == {"ok"}
    assert all(row.over_even and row.over_block for row in rows if (row.scope, row.routing) == ("layer", "skewed"))
    assert "compiled grouped_mm (skewed, backward)" in capsys.readouterr().out


@pytest.mark.slow
def test_the_loss_suite_from_the_command_line(tmp_path):
    arguments = "bench loss --workloads 32x16x99 --contenders ours eager --rounds 1 --steps 1 --first-call --json"
    assert cli.main([*arguments.split(), str(tmp_path / "json")]) == 0
    rows = load_json(tmp_path / "json").rows
    assert [(row.status, row.first_call_s is not None) for row in rows] == [("ok", False), ("ok", True), ("ok", False)]
