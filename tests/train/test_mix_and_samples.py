"""A mix's held-out losses and `train.samples`, in real jobs, against stock transformers."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

from moe_layer.cli import main
from moe_layer.train.data import Data, DataConfig, load_tokenizer
from tests.train.data.samples import chat, write_rows, write_texts
from tests.train.jobs import Job, slow_deepspeed
from tests.train.stock import SIZES, plain_loss, save_stock

PROMPTS = ["Hi", "A longer question?"]


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (2, ["parallel.ep=2"]),
        pytest.param(2, ["parallel.ep=2", "parallel.dispatch=fixed"], marks=pytest.mark.slow),
        pytest.param(2, ["parallel.ep=2", "lora=experts_and_attention"], marks=pytest.mark.slow),
        pytest.param(2, ["parallel.ep=2", "engine=deepspeed"], marks=slow_deepspeed),
    ],
)
def test_each_source_has_its_held_out_loss_and_samples_are_the_models_own(tmp_path, ranks, settings):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "eos_token_id": 256}
    save_stock(tmp_path / "base", Qwen3MoeConfig(**SIZES, **experts, output_router_logits=True))
    chats = write_rows(tmp_path / "chats.jsonl", [chat(f"{n}", "Yes") for n in range(60)])
    mix = {"chats": {"path": str(chats), "weight": 3}, "prose": {"path": str(write_texts(tmp_path / "prose.jsonl"))}}
    typed = [f"+data.mix.{name}.{key}={value}" for name, source in mix.items() for key, value in source.items()]
    typed += ["data.path=null", "data.eval_fraction=0.1", "train.eval_every=2", "train.sample_tokens=6"]
    job = Job(tmp_path / "run", *typed, *settings, model=[f"model={tmp_path / 'base'}"])
    output = job.run(f"train.samples={json.dumps(PROMPTS)}", ranks=ranks, hydra=True)[0].output

    assert main(["export", str(job.folder), str(tmp_path / "out")]) == 0
    model, tokenizer = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), load_tokenizer(DataConfig())
    assert model.config.output_router_logits
    model.config.output_router_logits = False
    config = DataConfig(mix=mix, eval_fraction=0.1, eval_sequences=5, cache_dir=str(tmp_path / "cache"))
    data = Data(config, tokenizer, seq_len=32, global_batch_size=8, micro_batch_size=8)
    with torch.no_grad():
        losses = {name: plain_loss(model, data.held_out(name)).item() for name in mix}
    assert {name: job.metric(f"source_eval_loss/{name}")[-1] for name in mix} == pytest.approx(losses, rel=1e-5)
    assert job.metric("eval_loss")[-1] == pytest.approx(0.75 * losses["chats"] + 0.25 * losses["prose"], rel=1e-5)
    assert job.metric("source_epoch/prose") == [data.source_epochs(step)["prose"] for step in (1, 2, 3)]
    assert "Epochs of each source by step 3: chats " in output

    samples = [json.loads(line) for line in (job.folder / "samples.jsonl").read_text().splitlines()]
    assert [(each["step"], each["prompt"]) for each in samples] == [(s, p) for s in (0, 2, 3) for p in PROMPTS]
    for sample in samples[-2:]:
        prompt = tokenizer.apply_chat_template(chat(sample["prompt"]), add_generation_prompt=True, return_tensors="pt")
        ids = model.generate(**prompt, max_new_tokens=6, do_sample=False)[0, prompt.input_ids.shape[1] :]
        assert sample["completion"] == tokenizer.decode(ids)
        assert repr(sample["completion"]) in output


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_sampling_changes_nothing_in_training(tmp_path, device):
    def run(name, *settings):
        job = Job(tmp_path / name, "moe=loss_free", "train.eval_every=2", "train.steps=5", f"train.device={device}")
        job.run("train.sample_tokens=3", "train.compile=false", *settings, device=device)
        return job.metric("loss"), job.metric("layer_imbalance")

    assert run("with", 'train.samples=["x ="]') == run("without")
    assert len((tmp_path / "with/samples.jsonl").read_text().splitlines()) == 3
