"""The presets: their sizes, their balancing, and what fine-tuning takes from its data."""

import json
import math
from pathlib import Path

import pytest

from moe_layer.cli import main
from moe_layer.nn.experts import routed_experts
from moe_layer.train.data import DataConfig, load_tokenizer
from moe_layer.train.models.source import new_model
from moe_layer.train.planning.resolve import Hardware, resolve
from moe_layer.train.run.request import Start, request_of
from moe_layer.train.settings.arguments import parse
from moe_layer.train.settings.files import presets
from tests.train.jobs import Job

BILLIONS = {
    "tiny": 0.001,
    "tiny-llama4": 0.001,
    "small": 0.054,
    "small-deepseek": 0.058,
    "gpt-oss-20b": 20.915,
    "gemma-4-26b-a4b": 25.233,
    "glm-4.7-flash": 29.943,
    "qwen3-30b-a3b": 30.532,
    "nemotron-3-nano-30b-a3b": 31.578,
    "qwen3.5-35b-a3b": 34.661,
    "mixtral-8x7b": 46.703,
    "gpt-oss-120b": 116.829,
}


def test_no_preset_is_left_out():
    assert presets() == sorted([*BILLIONS, "pretrained"])


@pytest.mark.parametrize(
    "preset", [pytest.param(name, marks=[pytest.mark.slow] if size > 1 else []) for name, size in BILLIONS.items()]
)
def test_a_preset_has_its_size_and_balances_its_experts(preset):
    model = new_model(parse([f"model={preset}"]).config, load_tokenizer(DataConfig())).build()
    assert round(sum(parameter.numel() for parameter in model.parameters()) / 1e9, 3) == BILLIONS[preset]
    for _, experts in routed_experts(model):
        assert experts.config.aux_loss_weight or experts.config.bias_update_rate


@pytest.mark.slow
@pytest.mark.parametrize("preset", BILLIONS)
def test_a_preset_is_planned_without_data_and_could_be_exported(preset, capsys):
    assert main(["plan", f"model={preset}", "parallel.ep=8", "--gpus=16", "--gpu-memory=288"]) == 0
    assert "Warning" not in capsys.readouterr().out


@pytest.mark.slow
def test_the_deepseek_preset_exports_the_bias_that_it_learnt(tmp_path):
    from transformers import AutoModelForCausalLM

    sizes = ["model.config.hidden_size=32", "model.config.num_hidden_layers=2", "moe.intermediate_size=16"]
    job = Job(tmp_path / "run", "moe=loss_free", model=["model=small-deepseek", *sizes])
    job.run()
    assert main(["export", str(job.folder), str(tmp_path / "out")]) == 0
    bias = AutoModelForCausalLM.from_pretrained(tmp_path / "out").model.layers[1].mlp.gate.e_score_correction_bias
    assert bias.any()
    assert bias.equal(job.weights()["model.model.layers.1.mlp.gate.e_score_correction_bias"])


def test_fine_tuning_makes_one_pass_in_sequences_that_fit_and_keeps_them_when_it_goes_on(tmp_path):
    def write_chats(name, longest):
        answers = ["a" * 600] * 21 + ["b" * longest]
        turns = [
            [{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": a}] for n, a in enumerate(answers)
        ]
        (tmp_path / name).write_text("".join(json.dumps({"messages": each}) + "\n" for each in turns))
        return f"data.path={tmp_path / name}"

    base = Job(tmp_path / "base", "train.steps=1", "model.config.num_hidden_layers=1")
    base.run()
    job = Job(tmp_path / "run")
    job.settings = (f"model={base.folder}", f"run.dir={job.folder}", f"data.cache_dir={tmp_path}/cache")
    job.settings += ("train.device=cpu", "train.global_batch_size=1", "data.eval_fraction=0")
    job.run(write_chats("first.jsonl", 1500))
    steps, chosen = len(job.metric("step")), job.config()
    assert job.metric("epoch")[-2] < 1 <= job.metric("epoch")[-1]
    assert (chosen["train"]["seq_len"], chosen["optimizer"]["warmup_steps"]) == (2048, math.ceil(0.05 * steps))

    job.run(write_chats("second.jsonl", 10), "checkpoint.allow_changes=[data]", "train.epochs=4")
    assert job.metric("epoch")[-2] < 4 <= job.metric("epoch")[-1]
    assert len(job.metric("step")) > 20
    assert (job.config()["train"]["seq_len"], job.config()["optimizer"]["warmup_steps"]) == (2048, 1)


@pytest.mark.parametrize(
    ("line", "every"),
    [
        ("parallel.ep=2", 100),
        ("parallel.ep=2 engine=deepspeed train.precision=bf16", 100),
        ("parallel.ep=2 parallel.rebalance_every=0", 0),
        ("parallel.ep=1", 0),
        ("parallel.ep=2 parallel.max_rows=10", 0),
        ("parallel.ep=2 engine=deepspeed engine.zero_stage=0 train.precision=bf16", 0),
    ],
)
def test_experts_are_rebalanced_wherever_they_can_move(line, every):
    request = request_of(parse(line.split()), Start(Path("unused")), 2)
    assert resolve(request, Hardware(2), for_data=False).config.parallel.rebalance_every == every
