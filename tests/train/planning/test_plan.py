"""`moe-layer plan`, against peaks that `moe-layer bench job` measured on an H100."""

import re

import pytest

from moe_layer.cli import main

QWEN, GPT_OSS = "model=qwen3-30b-a3b", "model=gpt-oss-20b"
LORA = "lora=experts_and_attention --gpus 1 parallel.ep=1 train.global_batch_size=16"
LEAN = "lora.rank=8 optimizer.precision=lean"
# The settings; the micro-batch and the recomputation that they ran with; the GiB that were reserved.
MEASURED = [
    (f"{QWEN} parallel.ep=8 train.global_batch_size=128", 4, "all", 69.4),
    (f"{QWEN} parallel.ep=8 train.global_batch_size=16 train.seq_len=1024", 2, "none", 71.8),
    (f"{GPT_OSS} parallel.ep=8 train.global_batch_size=32 train.micro_batch_size=1", 1, "none", 68.1),
    (f"{GPT_OSS} {LORA} model.quantize=mxfp4", 4, "none", 53.3),
    (f"{QWEN} {LORA} model.quantize=nf4", 8, "experts", 70.3),
    (f"{GPT_OSS} {LORA} model.quantize=mxfp4 --gpu-memory 24", 2, "most", 20.4),
    (f"{QWEN} {LORA} {LEAN} model.quantize=nf4 train.seq_len=2048 --gpu-memory 24", 1, "all", 21.5),
    (f"model=gpt-oss-120b {LORA} {LEAN} model.quantize=mxfp4", 4, "all", 73.1),
]


@pytest.mark.parametrize(("settings", "micro_batch", "recompute", "reserved"), MEASURED)
def test_the_plan_is_the_one_that_ran_and_its_peak_is_within_a_tenth(
    settings, micro_batch, recompute, reserved, capsys
):
    assert main(["plan", *settings.split()]) == 0
    output = capsys.readouterr().out
    assert re.search(rf"train\.micro_batch_size={micro_batch} .*train\.recompute={recompute},", output)
    assert float(re.search(r"peak +([\d.]+)", output)[1]) == pytest.approx(reserved, rel=0.1)


def test_a_job_that_cannot_fit_is_told_of_changes_that_each_make_it_fit(capsys):
    settings = [QWEN, "parallel.ep=4", "--gpus", "4"]
    assert main(["plan", *settings]) == 1
    output = capsys.readouterr().out
    assert "8 GPUs with parallel.ep=8" in output
    remedies = re.findall(r"with ((?:lora|optimizer|train)\.\w+=\w+)[,.]", output)
    assert remedies
    assert all(main(["plan", *settings, remedy]) == 0 for remedy in remedies)
