"""The trainer on quantised checkpoints, and what it exports."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from moe_layer.cli import main
from moe_layer.train.data import DataConfig, load_tokenizer
from tests.quantised.published import FORMATS
from tests.quantised.test_training import source
from tests.tiers import slow_but
from tests.train.jobs import Job, needs_deepspeed
from tests.train.stock import data_of, plain_loss
from tests.train.test_fast_path import assert_follows, without_inductor

peft = pytest.importorskip("peft")

ADAPTERS = ("lora.rank=3", "lora.modules=[all-linear,router,embed_tokens,lm_head]", "optimizer.lr=0.005")


def job_on(folder, format, *settings):
    options, stock = source(folder, format, vocab_size=272)
    load_tokenizer(DataConfig()).save_pretrained(options["name_or_folder"])
    packing = ["model.quantize=nf4"] if format == "nf4" else []
    model = ("model=pretrained", f"model.name={options['name_or_folder']}", *packing)
    return Job(folder / "run", *settings, model=model), stock.float()


def export(job, name, *options):
    assert main(["export", str(job.folder), str(job.folder.parent / name), *options]) == 0
    return job.folder.parent / name


@pytest.mark.parametrize(
    ("format", "engine"),
    [
        *slow_but([("mxfp4", "fsdp"), ("nf4", "fsdp")], ("mxfp4", "fsdp")),
        pytest.param("fp8", "deepspeed", marks=needs_deepspeed),
    ],
)
def test_a_run_resumes_in_another_layout_and_exports_what_it_trained(tmp_path, format, engine):
    job, stock = job_on(tmp_path, format, *ADAPTERS, f"engine={engine}")
    job.run("parallel.ep=2", "train.steps=2", ranks=2)
    job.run("train.eval_every=3", *(["parallel.ep=2"] * (engine == "deepspeed")), ranks=1 + (engine == "deepspeed"))
    data = data_of(job)
    assert job.metric("loss")[0] == pytest.approx(plain_loss(stock, data.batch(1)).item(), rel=1e-5)

    before = plain_loss(stock.eval(), data.held_out()).item()
    merged = AutoModelForCausalLM.from_pretrained(export(job, "merged", "--dtype", "float32"))
    for model in (merged, peft.PeftModel.from_pretrained(stock, export(job, "adapter", "--adapter"))):
        assert job.metric("eval_loss")[-1] == pytest.approx(plain_loss(model.eval(), data.held_out()).item(), rel=1e-5)
    assert job.metric("eval_loss")[-1] < 0.98 * before
    assert AutoModelForCausalLM.from_pretrained(export(job, "default")).dtype == torch.float32


@pytest.mark.slow
def test_compiled_and_recomputed_layers_with_fixed_dispatch_train_as_eager_ones_do(tmp_path):
    eager, _ = job_on(tmp_path, "mxfp4", *ADAPTERS, "parallel.ep=2", "train.eval_every=3")
    fast = Job(tmp_path / "fast", *eager.settings, f"run.dir={tmp_path / 'fast'}", model=())
    eager.run(ranks=2)
    settings = ("train.compile=true", "train.recompute=experts", "parallel.dispatch=fixed")
    assert "eagerly" not in fast.run(*settings, ranks=2, patch=without_inductor)[0].output
    assert_follows(fast, eager, 1e-5)


def test_one_changed_code_in_the_base_is_noticed(tmp_path):
    job, _ = job_on(tmp_path, "int4", "lora.rank=2")
    job.run("train.steps=1")
    tensors = load_file(path := tmp_path / "quantised" / "model.safetensors")
    tensors["model.layers.1.mlp.experts.5.down_proj.weight_packed"][7, 2] ^= 1
    save_file(tensors, path)
    assert "are not those that" in job.error()


@pytest.mark.parametrize("format", slow_but(FORMATS, "mxfp4"))
def test_a_job_without_adapters_widens_the_base_and_exports_plain_weights(tmp_path, format):
    job, stock = job_on(tmp_path, format, "train.eval_every=3", "optimizer.lr=0.002", "parallel.ep=2")
    assert "was widened as it loaded" in job.run(ranks=2)[0].output
    data = data_of(job)
    assert job.metric("loss")[0] == pytest.approx(plain_loss(stock, data.batch(1)).item(), rel=1e-5)
    trained = AutoModelForCausalLM.from_pretrained(export(job, "out")).eval()
    assert job.metric("eval_loss")[-1] == pytest.approx(plain_loss(trained, data.held_out()).item(), rel=1e-5)
    assert not any(torch.equal(tensor, stock.state_dict()[key]) for key, tensor in trained.state_dict().items())


def test_packing_the_experts_needs_adapters(tmp_path):
    job, _ = job_on(tmp_path, "nf4")
    assert "quantised weights cannot train themselves" in job.error()
