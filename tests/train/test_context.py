"""Jobs with `parallel.cp` give one process's losses and weights, and go on at any other CP."""

import itertools
import re
from pathlib import Path

import pytest
import torch
from torch.nn.utils import parameters_to_vector
from transformers import AutoConfig

from moe_layer.cli import main
from moe_layer.train.planning.memory import GIB
from moe_layer.train.planning.resolve import Hardware, resolve
from moe_layer.train.run.request import Start, request_of
from moe_layer.train.settings.arguments import parse
from tests.hf.fast.test_context import with_slow_decay
from tests.oracle import relative_error
from tests.train.jobs import Job
from tests.train.planning.test_plan import QWEN, parts_of
from tests.train.stock import LIKE_SGD, SIZES, save_stock
from tests.train.test_fast_path import EAGER, assert_follows, counting_replays, without_inductor

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
FAMILIES = {
    "qwen3_moe": EXPERTS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 16, "sliding_window": 12},
    "qwen3_5_moe_text": {
        **EXPERTS,
        "shared_expert_intermediate_size": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
}
BALANCING = ("moe.aux_loss_weight=0.1", "moe.z_loss_weight=0.01")
METRICS = ("loss", "eval_loss", "grad_norm", "tokens", "attention_share", "routing/load_loss", "routing/imbalance")


def job_of(folder, family, *settings):
    if not (base := folder.parent / "base").exists():
        save_stock(base, AutoConfig.for_model(family, **SIZES, **FAMILIES[family]))
    return Job(
        folder, *LIKE_SGD, *BALANCING, "train.eval_every=3", "train.epochs=null", *settings, model=(f"model={base}",)
    )


def assert_same_run(got, want, norm_tolerance=1e-5):
    for name in METRICS:
        ours, theirs = ([value or 0 for value in job.metric(name)] for job in (got, want))
        assert theirs[-1], name
        assert ours == pytest.approx(theirs, rel=norm_tolerance if name == "grad_norm" else 1e-5), name
    torch.testing.assert_close(got.weights(), want.weights(), rtol=0, atol=1e-5)


def test_a_run_goes_on_at_any_cp_and_is_that_of_one_process(tmp_path):
    want, got = (job_of(tmp_path / name, "qwen3_moe", "checkpoint.every=1") for name in ("one", "split"))
    want.run()
    assert (
        "EP 2, CP 2"
        in got.run("train.steps=1", "train.eval_every=0", "parallel.cp=2", "parallel.ep=2", ranks=4)[0].output
    )
    got.run("parallel.cp=4", "parallel.ep=1", "train.eval_every=3", ranks=4)
    assert_same_run(got, want)
    assert "parallel.cp=1" in got.run("train.steps=4")[0].output  # the run's own does not fit one rank


@pytest.mark.slow
def test_a_batch_smaller_than_the_ranks_is_split_unasked(tmp_path):
    small = ("train.global_batch_size=1", "train.micro_batch_size=null")
    want, got = (job_of(tmp_path / name, "qwen3_moe", *small) for name in ("one", "split"))
    want.run()
    assert "Each sequence is split over 2 ranks (parallel.cp=2)" in got.run("train.steps=2", ranks=2)[0].output
    assert "CP" not in got.run()[0].output
    assert got.metric("loss") == pytest.approx(want.metric("loss"), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_every_cp_with_every_ep(family, tmp_path):
    want = job_of(tmp_path / "one", family)
    want.run()
    for cp in (2, 4):
        for ep in (1, 2, 4):
            got = job_of(tmp_path / f"cp{cp}-ep{ep}", family, f"parallel.cp={cp}", f"parallel.ep={ep}")
            got.run(ranks=4)
            # By its third step the tiny Qwen3.5's norm magnifies any rounding, that of EP alone too, to 2e-4.
            assert_same_run(got, want, 1e-3 if family == "qwen3_5_moe_text" else 1e-5)


@pytest.mark.slow
def test_a_recurrent_state_that_lasts_across_the_ranks(tmp_path):
    """A new Qwen3.5 forgets within a few tokens."""
    config = AutoConfig.for_model("qwen3_5_moe_text", **SIZES, **FAMILIES["qwen3_5_moe_text"])
    with_slow_decay(save_stock(tmp_path / "base", config)).save_pretrained(tmp_path / "base")
    want = job_of(tmp_path / "one", "qwen3_5_moe_text")
    want.run()
    for cp, ep in itertools.product((2, 4), (1, 2, 4)):
        got = job_of(tmp_path / f"cp{cp}-ep{ep}", "qwen3_5_moe_text", f"parallel.cp={cp}", f"parallel.ep={ep}")
        got.run(ranks=4)
        # In one process too, another order of sums moves the third step's norm by 1.5e-5.
        assert_same_run(got, want, norm_tolerance=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        ("lora=experts_and_attention", "lora.rank=4"),
        ("train.loss=logits", "train.seq_len=35", "moe.aux_loss_scope=sequence", "train.recompute=all"),
        ("moe.aux_loss_scope=global_batch", "moe.bias_update_rate=0.01", "checkpoint.exportable=false"),
        ("train.compile=true", "train.recompute=most", "parallel.dispatch=fixed", "train.samples=[The]"),
    ],
    ids=["adapters", "odd length", "global balancing", "compiled"],
)
def test_other_settings(settings, tmp_path):
    want, got = (job_of(tmp_path / name, "qwen3_moe", *settings) for name in ("one", "split"))
    want.run("train.compile=false")
    assert "eagerly" not in got.run("parallel.cp=2", "parallel.ep=2", ranks=2)[0].output
    assert_same_run(got, want)


@pytest.mark.slow
def test_bf16_follows_the_unsplit_job(tmp_path):
    run = ("train.precision=bf16", "optimizer.lr=0.01")
    want, got = (job_of(tmp_path / name, "qwen3_5_moe_text", *run) for name in ("one", "split"))
    want.run()
    got.run("parallel.cp=2", ranks=2)
    assert got.metric("loss") == pytest.approx(want.metric("loss"), rel=2e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (("parallel.cp=3", "--gpus", "8"), "parallel.cp must be a divisor of the number of ranks (8)"),
        (("parallel.cp=64",), "64 does not divide a layer's 32 heads"),
        (("parallel.cp=2", "engine=deepspeed"), "engine must be fsdp for parallel.cp=2"),
        (("parallel.cp=2", "--gpus", "8", "train.global_batch_size=2"), "ranks / parallel.cp"),
        (("--gpus", "64", "train.global_batch_size=1"), "multiple of the 64 ranks, since parallel.cp=64 cannot"),
    ],
)
def test_what_cannot_be_split_is_refused_before_the_start(settings, words, capsys):
    with pytest.raises(SystemExit):
        main(["plan", QWEN, *settings])
    assert words in capsys.readouterr().err


def test_the_plan_counts_a_ranks_run_in_the_layers(capsys):
    long, output = parts_of(
        capsys, "parallel.ep=16", "parallel.cp=16", "train.seq_len=262144", "train.global_batch_size=1"
    )
    short, _ = parts_of(capsys, "parallel.ep=16", "train.seq_len=16384", "train.global_batch_size=16")
    assert "EP 16, CP 16" in output
    assert long["activations"] == short["activations"]
    assert long["peak"] > short["peak"]


def test_sequences_are_split_when_nothing_else_fits_and_the_host_is_used_only_if_it_has_room(capsys):
    long = ["parallel.ep=8", "train.seq_len=163840", "train.global_batch_size=8"]
    assert main(["plan", QWEN, *long]) == 0
    assert re.search(r"split over \d ranks \(parallel.cp=\d\), since nothing else fits", capsys.readouterr().out)
    assert main(["plan", QWEN, *long, "parallel.cp=1"]) == 1
    assert "would fit with parallel.cp=2" in capsys.readouterr().out

    request = request_of(parse([QWEN, *long]), Start(Path("run")), 8)
    roomy, short = (
        resolve(request, Hardware(8, 79 * GIB + GIB // 5, host_bytes=host * GIB), for_data=False).plan
        for host in (200, 50)
    )
    assert (roomy.choice.offloads, short.choice.offloads, short.fits) == (True, False, True)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_on_nccl_replayed_graphs_follow_one_process_in_fp32(family, device, tmp_path):
    """In bf16, and wide enough for the Hopper kernels. A CPU only traces the same job."""
    wide = {"hidden_size": 128, "head_dim": 32, "initializer_range": 0.05}
    wide |= {name: 128 for name in FAMILIES[family] if name.endswith(("intermediate_size", "head_dim"))}
    save_stock(tmp_path / "base", AutoConfig.for_model(family, **SIZES | FAMILIES[family] | wide))
    run = (*BALANCING, "train.epochs=null", "train.steps=5", "train.eval_every=3", "train.precision=bf16")
    run += ("train.seq_len=256", "train.global_batch_size=4", "train.micro_batch_size=1", "parallel.ep=2")
    run += (f"train.device={device}", "optimizer.lr=0.0003")
    model = (f"model={tmp_path / 'base'}",)
    start, want, got = (Job(tmp_path / name, *run, model=model) for name in ("start", "whole", "split"))
    want.run(*EAGER, "parallel.ep=1", "train.device=cpu", "train.precision=fp32")
    fast = ("parallel.cp=2", "parallel.dispatch=fixed", "train.compile=true", "train.recompute=most")
    outcomes = got.run(*fast, ranks=2, device=device, patch=counting_replays if device == "cuda" else without_inductor)
    assert not any("eagerly" in outcome.output for outcome in outcomes), outcomes[0].output
    assert device == "cpu" or all(outcome.found for outcome in outcomes), outcomes[0].output
    assert_follows(got, want, 2e-2)
    start.run(*EAGER, "parallel.ep=1", "train.device=cpu", "train.steps=1", "optimizer.lr=1e-30")
    ours, theirs, first = (parameters_to_vector(map(job.weights().get, want.weights())) for job in (got, want, start))
    # AdamW's first updates follow the gradient's sign, which bf16 flips where the gradient is small.
    assert relative_error(ours - first, theirs - first) < 0.2
