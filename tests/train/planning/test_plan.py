"""`moe-layer plan`, against peaks that `moe-layer bench job` measured on an H100."""

import re

import pytest

from moe_layer.cli import main

QWEN, GPT_OSS = "model=qwen3-30b-a3b", "model=gpt-oss-20b"
LORA = "lora=experts_and_attention --gpus 1 parallel.ep=1 train.global_batch_size=16"
LEAN = "lora.rank=8 optimizer.precision=lean"
EP_8 = "parallel.ep=8 train.global_batch_size=128"
# The settings; the micro-batch, the recomputation and the spared layers that they ran with; the GiB that were reserved.
MEASURED = [
    (f"{QWEN} {EP_8}", 4, "all", 0, 69.2),
    (f"model=gemma-4-26b-a4b {EP_8}", 4, "most", 5, 69.7),
    (f"{QWEN} parallel.ep=8 train.global_batch_size=16 train.seq_len=1024", 2, "none", 0, 71.8),
    (f"{GPT_OSS} parallel.ep=8 train.global_batch_size=32", 1, "none", 0, 68.1),
    (f"{QWEN} {LORA} model.quantize=nf4", 8, "experts", 0, 70.3),
    (f"model=qwen3.5-35b-a3b {LORA} model.quantize=nf4", 4, "experts", 8, 73.0),
    (f"model=qwen3.5-35b-a3b {LORA} model.quantize=nf4", 8, "most", 17, 72.5),
    (f"{GPT_OSS} {LORA} model.quantize=mxfp4 --gpu-memory 24", 2, "most", 11, 21.4),
    (f"{QWEN} {LORA} {LEAN} model.quantize=nf4 train.seq_len=2048 --gpu-memory 24", 1, "all", 0, 21.5),
    (f"{QWEN} parallel.ep=8 train.global_batch_size=1 train.seq_len=131072", 1, "all", 21, 71.9),
    (f"{QWEN} parallel.ep=16 train.global_batch_size=1 train.seq_len=262144", 1, "most", 0, 38.5),
    (f"{QWEN} parallel.ep=4 optimizer.offload=true", 4, "experts", 0, 70.1),
    (f"{GPT_OSS} parallel.ep=2 train.global_batch_size=6 optimizer.offload=true", 1, "experts", 0, 73.1),
    (f"model=gpt-oss-120b {LORA} {LEAN} model.quantize=mxfp4", 4, "all", 31, 76.6),
    (f"{QWEN} parallel.ep=8 optimizer.precision=lean moe.fp8=true", 8, "most", 12, 70.6),
]


def printed_peak(capsys):
    return float(re.search(r"peak +([\d.]+)", capsys.readouterr().out)[1])


@pytest.mark.parametrize(("settings", "micro_batch", "recompute", "spared", "reserved"), MEASURED)
def test_the_planned_peak_is_within_a_tenth_of_what_ran(settings, micro_batch, recompute, spared, reserved, capsys):
    ran = f"train.micro_batch_size={micro_batch} train.recompute={recompute} train.spared_layers={spared}"
    assert (
        main(["plan", *ran.split(), *["optimizer.offload=false"] * ("offload" not in settings), *settings.split()]) == 0
    )
    assert printed_peak(capsys) == pytest.approx(reserved, rel=0.1)


@pytest.mark.parametrize(
    ("settings", "measured"),
    [
        (f"{QWEN} parallel.ep=8", 15_004),
        (f"{QWEN} parallel.ep=8 train.global_batch_size=1 train.seq_len=131072", 2_214),
        (f"{GPT_OSS} {LORA} model.quantize=mxfp4 train.global_batch_size=1 train.seq_len=131072", 6_457),
    ],
)
def test_the_estimate_for_whole_documents_is_within_a_tenth_of_what_ran(settings, measured, capsys):
    assert main(["plan", *settings.split()]) == 0
    estimate = re.search(r"roughly ([\d,]+)", capsys.readouterr().out)[1]
    assert int(estimate.replace(",", "")) == pytest.approx(measured, rel=0.1)


def test_the_plan_for_80_gb_is_the_one_that_the_job_chose_on_an_h100(capsys):
    assert main(["plan", QWEN, "parallel.ep=8"]) == 0
    assert "train.recompute=all, but most in 25 of the layers" in capsys.readouterr().out


def test_a_job_whose_state_nearly_fills_its_gpu_is_planned_with_no_less_than_it_reserved(capsys):
    job = f"{QWEN} {LORA} model.quantize=nf4 train.seq_len=2048 train.recompute=all --gpu-memory 24"
    assert main(["plan", *job.split()]) == 0
    assert 21.5 <= printed_peak(capsys) <= 22


def test_gpt_oss_with_no_recomputation_is_planned_at_most_12_percent_above_what_it_reserved(capsys):
    job = f"{GPT_OSS} {LORA} model.quantize=mxfp4 train.micro_batch_size=4 train.recompute=none"
    assert main(["plan", *job.split()]) == 0
    assert 50.6 <= printed_peak(capsys) <= 1.12 * 50.6


def test_under_counted_dispatch_a_layer_that_is_not_repeated_keeps_the_rows_that_arrived(capsys):
    settings = [QWEN, "parallel.ep=16", "train.global_batch_size=16", "train.seq_len=16384", "train.recompute=experts"]
    settings += ["parallel.cp=1", "optimizer.offload=false"]
    assert [main(["plan", *settings, f"parallel.dispatch={each}"]) for each in ("fixed", "counted")] == [0, 1]


def test_spare_memory_lets_some_layers_recompute_less_unless_the_level_is_given(capsys):
    def plan(*settings):
        assert (
            main(["plan", "model=gemma-4-26b-a4b", "parallel.ep=8", "--no-data", "data.tokenizer=bytes", *settings])
            == 0
        )
        output = capsys.readouterr().out
        return output, *(float(re.search(rf"{name} +([\d.]+)\n", output)[1]) for name in ("peak", "usable"))

    output, peak, usable = plan()
    assert re.search(r"train\.recompute=most, but experts in \d+ of the layers", output)
    assert usable - 1 < peak <= usable
    output, whole_peak, _ = plan("train.recompute=most")
    assert "but experts" not in output
    assert whole_peak < peak - 1


def test_where_short_documents_leave_the_choice_open_attention_is_not_repeated(capsys):
    assert main(["plan", QWEN, "parallel.ep=8", "optimizer.precision=lean"]) == 0
    assert re.search(r"train\.recompute=(most|experts)", capsys.readouterr().out)


def test_a_job_that_cannot_fit_is_told_of_changes_that_each_make_it_fit(capsys):
    settings = [QWEN, "parallel.ep=4", "--gpus", "4", "optimizer.offload=false"]
    assert main(["plan", *settings]) == 1
    output = capsys.readouterr().out
    assert "8 GPUs with parallel.ep=8" in output
    remedies = re.findall(r"with ((?:lora|optimizer|train)\.\w+=\w+)[,.]", output)
    assert "optimizer.offload=true" in remedies
    assert all(main(["plan", *settings, remedy]) == 0 for remedy in remedies)


def parts_of(capsys, *settings):
    assert main(["plan", QWEN, "train.micro_batch_size=1", "train.recompute=all", *settings]) == 0
    output = capsys.readouterr().out
    return {
        name: float(size.replace(",", "")) for name, size in re.findall(r"  (\w[^\n]*?) +([\d.,]+)\n", output)
    }, output


def test_the_state_is_counted_by_its_rule_and_goes_to_the_host_only_when_nothing_else_fits(capsys):
    experts, ends, dense = (count / 2**30 for count in (28.991e9, 0.622e9, 1.541e9))  # ends: the embedding and the head
    parts, output = parts_of(capsys, "parallel.ep=8", "optimizer.name=muon")
    assert parts["optimizer"] == pytest.approx((4 * (experts + dense) + 4 * ends) / 8, abs=0.06)
    assert "optimizer.offload" not in output
    assert re.search(r"roughly 1\d,000 to 1\d,000 tokens a second on each GPU, and [\d.]+ to [\d.]+ days", output)

    parts, _ = parts_of(capsys, "parallel.ep=8", "train.freeze=[experts]")
    want = {"weights": 4 * (experts + dense) / 8, "gradients": 4 * dense / 8, "optimizer": 8 * dense / 8}
    assert {name: parts[name] for name in want} == pytest.approx(want, abs=0.06)

    parts, output = parts_of(capsys, "parallel.ep=4", "checkpoint.every=0")
    assert "kept in host memory (optimizer.offload), since nothing else fits" in output
    want = {"weights": (2 * experts + 4 * dense) / 4, "gradients": experts + dense, "optimizer": 0.75}
    want["host memory, for each GPU"] = (10 * experts + 8 * dense) / 4
    assert {name: parts[name] for name in want} == pytest.approx(want, abs=0.06)
