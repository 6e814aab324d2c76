"""What each release stored still opens: runs, exports, checkpoints, metrics, tuning files and benchmark results."""

import csv
import json
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

import moe_layer.hf
from moe_layer import cli
from moe_layer.lora import load_adapter
from tests.cases import assert_close
from tests.ranks import run_ranks
from tests.release import commands, surface, user_code
from tests.train.jobs import needs_deepspeed

SHORT = ("run.dir=", "--config-path=")  # with which its folder alone resumes a run
ROUNDING = 1e-4  # fp32, through two steps of AdamW


def metrics_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def run_folder(release, name):
    return Path(surface.released(release)["runs"][name])


def each_of(table):
    pairs = [(release, name) for release, names in table.items() for name in names]
    return [pytest.param(*pair, marks=[needs_deepspeed] if pair[1] == "deepspeed" else []) for pair in pairs]


@pytest.mark.parametrize(("release", "name"), each_of(commands.RUNS))
@pytest.mark.parametrize("how", ["the same command", *(pytest.param(each, marks=pytest.mark.slow) for each in SHORT)])
def test_a_run_resumes_and_goes_on_as_the_release_did(release, name, how, stored):
    run, (ranks, arguments) = run_folder(release, name), commands.RUNS[release][name]
    want = metrics_of(run)

    output = commands.train(ranks, f"{how}{run}" if how in SHORT else arguments)
    assert f"Resuming from {run}" in " ".join(output.split())
    got = metrics_of(run)
    assert got[: commands.SAVED_STEP] == want[: commands.SAVED_STEP]
    for now, then in zip(got, want, strict=True):
        assert then.keys() - now.keys() == set()
        steady = then.keys() & {"step", "loss", "eval_loss", "grad_norm", "lr", "tokens", "epoch", "routing/imbalance"}
        assert {key: now[key] for key in steady} == pytest.approx({key: then[key] for key in steady}, rel=ROUNDING)


@pytest.mark.parametrize(("release", "export"), each_of(commands.EXPORTS))
def test_a_checkpoint_exports_as_it_did(release, export, stored):
    name, *options = commands.EXPORTS[release][export]
    assert cli.main(["export", str(run_folder(release, name)), "today", *options]) == 0
    (file,) = Path("exported", export).glob("*.safetensors")
    got, want = load_file(Path("today", file.name)), load_file(file)
    assert got.keys() == want.keys()
    assert_close(got, want, 1e-6 if export == "merged" else 0)


@pytest.mark.parametrize("release", ["f6b884c"])
@pytest.mark.parametrize("name", user_code.TRAINER_RUNS)
def test_trainer_resumes_and_goes_on_as_the_release_did(name, stored):
    ranks, adapted = user_code.TRAINER_RUNS[name]
    got, *_ = run_ranks(user_code.under_trainer, ranks, "today", adapted, f"trainer/{name}/checkpoint-2")
    assert not Path("today/checkpoint-2").exists()
    assert_close(got, torch.load(f"trainer/{name}.expected.pt"), ROUNDING)


@pytest.mark.parametrize("release", ["f6b884c"])
def test_an_adapter_for_quantised_experts_loads_onto_its_base(stored):
    model, ids = moe_layer.hf.from_pretrained("exported/wide", dtype=torch.float32, quantize="nf4"), torch.arange(18)
    want = transformers.AutoModelForCausalLM.from_pretrained("exported/merged", dtype=torch.float32)(ids[None]).logits
    error_without = (model(ids[None]).logits - want).norm()
    load_adapter(model, "exported/adapter")
    assert (model(ids[None]).logits - want).norm() < 0.1 * error_without  # The merged weights were rounded to bf16.


def test_an_exported_adapter_loads_onto_its_base(stored):
    model = moe_layer.hf.from_pretrained("exported/fsdp")
    load_adapter(model, "exported/adapter")
    merged, ids = transformers.AutoModelForCausalLM.from_pretrained("exported/merged"), torch.randint(256, (2, 9))
    assert_close({"logits": model(ids).logits}, {"logits": merged(ids).logits}, 1e-5)


@pytest.mark.parametrize("release", ["085fb3f", pytest.param("f6b884c", marks=pytest.mark.slow)])
def test_metrics_are_drawn(release, stored):
    from moe_layer.train.monitor.history import read_run

    runs = {name: run_folder(release, name) for name in commands.RUNS[release]}
    file = runs["fsdp"] / "metrics.jsonl"
    steps, losses = read_run(file, "released").series["loss"]
    assert list(zip(steps, losses[:, 0], strict=True)) == [(r["step"], r["loss"]) for r in metrics_of(runs["fsdp"])]
    assert cli.main(["report", *map(str, runs.values()), "--output", "report.svg"]) == 0
    assert all(run.name in Path("report.svg").read_text() for run in runs.values())


def test_benchmark_results_are_shown_and_converted(stored, capsys):
    assert cli.main(["bench", "--load", "bench.json", "--json", "today.json", "--csv", "today.csv"]) == 0
    assert capsys.readouterr().out == Path("bench.txt").read_text()
    got, want = (json.loads(Path(file).read_text())["rows"] for file in ("today.json", "bench.json"))
    assert all(now.items() >= then.items() for now, then in zip(got, want, strict=True))
    got, want = (list(csv.DictReader(Path(file).read_text().splitlines())) for file in ("today.csv", "bench.csv"))
    assert all(now.items() >= then.items() for now, then in zip(got, want, strict=True))


@pytest.mark.filterwarnings("error")
def test_a_tuning_file_is_used_and_added_to(stored, monkeypatch):
    pytest.importorskip("triton")
    from moe_layer.kernels.gemm import tuning_store
    from moe_layer.kernels.gemm.plan import Shape, Tile
    from moe_layer.kernels.runtime.launch import Gpu

    document = json.loads(Path("tuning/h100.json").read_text())
    monkeypatch.setenv("MOE_LAYER_TUNING_DIR", "tuning")
    monkeypatch.setattr(tuning_store, "triton_release", lambda: document["triton"])
    gpu, shape = Gpu("H100", "cuda", 90, 132, 227 * 1024), Shape("linear", torch.bfloat16, 768, 2048, False, 0)
    winners = {
        ("triton", shape): Tile(64, 128, 64, 4, 3, "persistent", False, 2),
        ("hopper", shape): Tile(128, 128, 64, 4, 5, "pingpong", False, 16),
    }
    assert tuning_store.load(gpu) == winners
    more = {("triton", shape._replace(columns=1024)): winners["triton", shape]}
    tuning_store.save(gpu, more)
    assert tuning_store.load(gpu) == winners | more
