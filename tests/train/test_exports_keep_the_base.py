"""An export is its base, changed only by training."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from moe_layer import hf
from moe_layer.cli import main
from moe_layer.train.data import DataConfig, load_tokenizer
from tests.hf.architectures import tiny
from tests.hf.tiny import build, whole
from tests.oracle import relative_error
from tests.quantised.published import edit_config
from tests.ranks import run_ranks
from tests.train.data.samples import chat, write_rows
from tests.train.jobs import Job

PREDICTION_LAYER = "model.layers.9.eh_proj.weight"


def job_on(folder, model, *settings):
    model.save_pretrained(folder / "base")
    load_tokenizer(DataConfig()).save_pretrained(folder / "base")
    return Job(folder / "run", "optimizer.lr=0.01", *settings, model=[f"model={folder / 'base'}"])


def export(job, name="out", *options):
    assert main(["export", str(job.folder), str(job.folder.parent / name), *options]) == 0
    return job.folder.parent / name


@pytest.mark.parametrize("settings", [(), ("lora=experts_and_attention",)])
def test_the_tower_is_carried_over_and_an_adapter_loads_on_both_classes(tmp_path, settings):
    stock = tiny("qwen3_5_moe", vocab_size=264)
    job = job_on(tmp_path, stock, *settings)
    (tmp_path / "base" / "preprocessor_config.json").write_text("{}")
    job.run()
    base, out = (load_file(folder / "model.safetensors") for folder in (tmp_path / "base", export(job)))
    assert base.keys() == out.keys()
    assert all(torch.equal(base[key], out[key]) for key in base if "visual" in key)
    assert (tmp_path / "out" / "preprocessor_config.json").exists()
    ids = torch.arange(40, 60)[None]
    want = type(stock).from_pretrained(tmp_path / "out")(ids).logits
    assert relative_error(stock.eval()(ids).logits, want) > 0.01
    if settings:
        peft, adapter = pytest.importorskip("peft"), export(job, "adapter", "--adapter")
        for loader in (type(stock), AutoModelForCausalLM):
            model = peft.PeftModel.from_pretrained(loader.from_pretrained(tmp_path / "base"), adapter)
            assert relative_error(model(input_ids=ids).logits, want) < 1e-5


def test_prediction_layers_and_the_configs_own_keys_stay(tmp_path, capsys):
    job = job_on(tmp_path, build("qwen3_moe", vocab_size=264), "moe.top_k=3")
    weights, extra = tmp_path / "base" / "model.safetensors", torch.randn(3, 5).bfloat16()
    save_file(load_file(weights) | {PREDICTION_LAYER: extra}, weights, {"format": "pt"})
    edit_config(tmp_path / "base", rope_parameters=None, rope_theta=1e6, torch_dtype="float32", vendor="kept")
    job.run()
    base, out = (
        json.loads((folder / "config.json").read_text())
        for folder in (tmp_path / "base", export(job, "out", "--dtype", "bfloat16"))
    )
    assert out == base | {"num_experts_per_tok": 3, "dtype": "bfloat16", "torch_dtype": "bfloat16"}
    assert torch.equal(load_file(tmp_path / "out" / "model.safetensors")[PREDICTION_LAYER], extra)

    hf.save_pretrained(hf.swap(AutoModelForCausalLM.from_pretrained(tmp_path / "base")), tmp_path / "swapped")
    assert PREDICTION_LAYER in load_file(tmp_path / "swapped" / "model.safetensors")
    (tmp_path / "base").rename(tmp_path / "moved")
    build("mixtral").save_pretrained(tmp_path / "another")
    for options, cause in (([], "with --drop base"), (["--base", str(tmp_path / "another")], "another kind")):
        with pytest.raises(SystemExit):
            export(job, "alone", *options)
        assert cause in capsys.readouterr().err
    assert PREDICTION_LAYER not in load_file(export(job, "alone", "--drop", "base") / "model.safetensors")
    assert PREDICTION_LAYER in load_file(export(job, "found", "--base", str(tmp_path / "moved")) / "model.safetensors")


def test_a_base_model_that_was_taught_to_chat_stops(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [chat(f"q{number}", "yes") for number in range(64)])
    job = job_on(tmp_path, build("qwen3_moe", vocab_size=264, eos_token_id=256), f"data.path={rows}")
    job.run("train.steps=15", "optimizer.schedule_steps=15")
    tokenizer, model = (
        auto.from_pretrained(export(job, auto.__name__)) for auto in (AutoTokenizer, AutoModelForCausalLM)
    )
    prompt = tokenizer.apply_chat_template(chat("q7"), add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt.input_ids.shape[1] :]
    assert tokenizer.decode(reply) == "yes<|im_end|>"


def test_what_an_export_cannot_hold_is_said_before_the_first_step(tmp_path):
    job = job_on(tmp_path, build("qwen3_moe", vocab_size=264), "moe=loss_free")
    assert "could not be exported: Qwen3MoeForCausalLM cannot hold score" in job.error("moe.score=sigmoid")
    output = job.run()[0].output
    assert output.index("export` will refuse this run") < output.index("step 1/3")
    assert "--own-layout" in output
    reloaded = hf.from_pretrained(export(job, "whole", "--own-layout"))
    assert reloaded.model.layers[0].mlp.router.selection_bias.any()


def fresh_head(folder):
    torch.manual_seed(torch.distributed.get_rank())
    return whole(
        hf.from_pretrained(folder, ep_size=2, model_class=AutoModelForSequenceClassification).score.state_dict()
    )


def test_a_head_for_another_task_starts_alike_on_all_ranks(tmp_path):
    build("qwen3_moe").save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="starts at random"):
        alone = hf.from_pretrained(tmp_path, model_class=AutoModelForSequenceClassification).score.weight
    assert all(torch.equal(head["weight"], alone) for head in run_ranks(fresh_head, 2, tmp_path))
    assert 0.05 < alone.std() < 0.2
