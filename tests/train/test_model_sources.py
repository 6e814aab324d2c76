"""What a job may change of a trained model, and what a new one must not lack."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from moe_layer.cli import main
from moe_layer.train.models.from_scratch import draw_hash_tables
from tests.hf.architectures import tiny
from tests.hf.tiny import build
from tests.train.jobs import ENGINES
from tests.train.stock import data_of, plain_loss
from tests.train.test_exports_keep_the_base import export, job_on

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


def assert_has_the_jobs_loss(model, job):
    assert job.metric("eval_loss")[-1] == pytest.approx(
        plain_loss(model.eval(), data_of(job).held_out()).item(), rel=1e-5
    )


@pytest.mark.parametrize("settings", [(), pytest.param(("lora=attention",), marks=pytest.mark.slow)])
def test_a_trained_model_is_lengthened_and_its_export_too(tmp_path, settings, capsys):
    job = job_on(
        tmp_path, build("qwen3_moe", vocab_size=264, max_position_embeddings=16), "train.eval_every=3", *settings
    )
    assert "model.config.hidden_size cannot change a trained MoE" in job.error("model.config.hidden_size=8")
    longer = (f"model.config.rope_parameters={json.dumps(YARN)}", "model.config.max_position_embeddings=24")
    assert "train.seq_len=32 is beyond the model's 24 positions" in job.run(*longer)[0].output
    model = AutoModelForCausalLM.from_pretrained(export(job))
    assert (model.config.max_position_embeddings, model.config.rope_parameters["factor"]) == (24, 4)
    assert_has_the_jobs_loss(model, job)
    if settings:
        with pytest.raises(SystemExit):
            main(["export", str(job.folder), str(tmp_path / "adapter"), "--adapter"])
        assert "rope_parameters is" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("engine", ENGINES)
def test_attention_alone_trains_resumes_and_exports(tmp_path, engine):
    base = build("qwen3_moe", vocab_size=264).bfloat16()
    job = job_on(tmp_path, base, "lora=attention", "parallel.ep=2", "train.eval_every=3", f"engine={engine}")
    assert "on 8 layers, and not on the experts" in job.run("train.steps=2", ranks=2)[0].output
    job.run(ranks=2)
    assert all(".self_attn." in key for key in job.weights())
    before, after = (load_file(folder / "model.safetensors") for folder in (tmp_path / "base", export(job)))
    for key, tensor in after.items():
        is_adapted = ".self_attn." in key and key.endswith("_proj.weight")
        assert (tensor.dtype, torch.equal(tensor, before[key])) == (
            (torch.float32, False) if is_adapted else (torch.bfloat16, True)
        )
    assert_has_the_jobs_loss(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), job)


@pytest.mark.slow
def test_a_run_in_bf16_is_exported_in_the_dtypes_of_its_base(tmp_path):
    job = job_on(tmp_path, build("qwen3_moe", vocab_size=264).bfloat16(), "train.precision=bf16", "train.steps=1")
    job.run()
    assert {tensor.dtype for tensor in load_file(export(job) / "model.safetensors").values()} == {torch.bfloat16}
    assert (tmp_path / "out/config.json").read_bytes() == (tmp_path / "base/config.json").read_bytes()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "out" / name).read_bytes() == (tmp_path / "base" / name).read_bytes()


def test_a_new_hash_table_gives_each_token_distinct_experts_and_each_expert_its_share():
    draw_hash_tables(model := tiny("deepseek_v4"), seed=0)
    tables = [table for key, table in model.state_dict().items() if key.endswith("tid2eid")]
    assert tables
    for table in tables:
        loads = table.flatten().bincount(minlength=8)
        assert (table[:, 0] != table[:, 1]).all()
        assert loads.max() - loads.min() <= 1


@pytest.mark.slow
def test_a_model_from_scratch_has_its_hash_table_and_promises_no_prediction_layer(tmp_path):
    job = job_on(tmp_path, tiny("deepseek_v4", vocab_size=264, num_nextn_predict_layers=1), "model.pretrained=false")
    assert "num_nextn_predict_layers=1 would add nothing" in job.error("model.config.num_nextn_predict_layers=1")
    job.run("train.steps=1")
    model = AutoModelForCausalLM.from_pretrained(export(job))
    assert len(model.model.layers[0].mlp.gate.tid2eid.unique()) == 8
    assert not model.config.num_nextn_predict_layers
