"""LoRA jobs and their exports, against stock PEFT."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen3MoeConfig

from moe_layer.cli import main
from moe_layer.core import boxes
from moe_layer.train.data import DataConfig, load_tokenizer
from moe_layer.train.loop import Loop
from tests.hf.tiny import FAMILIES, build
from tests.oracle import relative_error
from tests.spies import before
from tests.train.jobs import ENGINES, ENGINES_IF_SLOW, Job, needs_deepspeed, slow_deepspeed
from tests.train.stock import LIKE_SGD, SIZES, data_of, plain_loss, save_stock

peft = pytest.importorskip("peft")

MOE = {**SIZES, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
ADAPTERS = ("lora.rank=3", "lora.alpha=6", "lora.modules=[q_proj]", "optimizer.lr=0.02")
slow = pytest.mark.slow


@torch.no_grad()
def logits(model):
    return model.eval()(torch.arange(3, 99).view(4, 24)).logits


def held_out_loss(model, job):
    with torch.no_grad():
        return pytest.approx(plain_loss(model.eval(), data_of(job).held_out()).item(), rel=1e-5)


def export(job, *options):
    """As stock transformers, or stock PEFT, loads it."""
    folder = job.folder.parent / f"export-{len(list(job.folder.parent.iterdir()))}"
    assert main(["export", str(job.folder), str(folder), *options]) == 0
    assert AutoTokenizer.from_pretrained(folder)("a").input_ids == load_tokenizer(DataConfig())("a").input_ids
    assert (folder / "adapter_config.json").exists() == ("--adapter" in options)
    return (peft.AutoPeftModelForCausalLM if "--adapter" in options else AutoModelForCausalLM).from_pretrained(folder)


def refusal(capsys, job, *options):
    with pytest.raises(SystemExit):
        main(["export", str(job.folder), str(job.folder.parent / "refused"), *options])
    assert not (job.folder.parent / "refused").exists()
    return capsys.readouterr().err


def assert_exports_have_the_jobs_loss(job, *options):
    for kind in ((), ("--adapter",)):
        assert job.metric("eval_loss")[-1] == held_out_loss(export(job, *kind, *options), job)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock") / "base"
    save_stock(folder, Qwen3MoeConfig(**MOE))
    return folder


@pytest.fixture(scope="module")
def peft_run(base):
    """Three steps of stock PEFT, from a random adapter that it saved."""
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    settings = peft.LoraConfig(r=3, lora_alpha=2, init_lora_weights=False, **targets)
    torch.manual_seed(0)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), settings)
    model.save_pretrained(base.parent / "adapter")
    trained, data = [p for p in model.parameters() if p.requires_grad], data_of(Job(base.parent / "run"))
    optimizer = torch.optim.AdamW(trained, betas=(0.9, 0.95), eps=1, weight_decay=0.1)
    losses, norms = [], []
    for step, lr in enumerate((0.25, 0.5, 0.5 * (0.55 + 0.45 * math.cos(math.pi / 4))), 1):
        loss = plain_loss(model, data.batch(step))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 2).item())
        optimizer.param_groups[0]["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    return base.parent / "adapter", model, losses, norms


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "engine=fsdp"),
        (2, "parallel.ep=2 train.activation_checkpointing=true"),
        pytest.param(2, "parallel.ep=2 engine=deepspeed", marks=needs_deepspeed),
        pytest.param(2, "parallel.ep=1 train.loss=logits", marks=slow),
        pytest.param(4, "parallel.ep=2", marks=slow),
        pytest.param(4, "parallel.ep=4", marks=slow),
        pytest.param(2, "parallel.ep=2 engine=deepspeed engine.zero_stage=0", marks=slow_deepspeed),
        pytest.param(4, "parallel.ep=2 engine=deepspeed engine.zero_stage=2", marks=slow_deepspeed),
    ],
)
def test_training_and_both_exports_equal_a_plain_loop_over_peft(tmp_path, monkeypatch, base, peft_run, ranks, settings):
    adapter, model, losses, norms = peft_run
    job = Job(tmp_path / "run", *LIKE_SGD, *settings.split(), f"lora.adapter={adapter}", model=[f"model={base}"])
    output = job.run(ranks=ranks)[0].output
    assert job.metric("loss") == pytest.approx(losses, rel=1e-5)
    assert job.metric("grad_norm") == pytest.approx(norms, rel=1e-5)

    trained = model.get_nb_trainable_parameters()[0]
    assert sum(tensor.numel() for tensor in job.weights().values()) == trained
    assert f"LoRA: {trained:,} parameters train" in output
    assert not (job.folder / "lora-base").exists()
    monkeypatch.setattr(boxes, "CHUNK_ELEMENTS", 300)
    for kind in ((), ("--adapter",)):
        assert relative_error(logits(export(job, *kind)), logits(model)) < 1e-5


def test_flops_are_four_for_a_frozen_weight_and_six_for_an_adapters(finished):
    H, I, E, K, rank = 32, 16, 4, 2, 3
    layer = H * (32 + 16 + 16 + 32) + 2 * 8 + 2 * H + E * H + K * 3 * H * I  # attention, norms, router, experts
    frozen, adapters = 2 * layer + H + 259 * H, 2 * rank * (H + 32 + K * (H + 2 * I + I + H))
    per_token = finished.metric("tflops_per_gpu")[-1] * 1e12 / finished.metric("tokens_per_s")[-1]
    keys = (data_of(finished).batch(3).micro_batches[0].position_ids + 1).double().mean().item()
    assert per_token == pytest.approx(4 * frozen + 6 * adapters + 2 * 6 * 2 * H * keys)


def test_a_starting_adapter_may_be_widened_and_not_narrowed(tmp_path, base, peft_run):
    adapter, _, losses, _ = peft_run
    job = Job(tmp_path / "run", "train.steps=1", f"lora.adapter={adapter}", model=[f"model={base}"])
    assert "lora.rank must be at least that of lora.adapter (3), got 2" in job.error("lora.rank=2")
    assert "at rank 5 on the experts and on 4 other" in job.run("lora.rank=5", "lora.modules=[v_proj]")[0].output
    assert job.metric("loss") == pytest.approx(losses[:1], rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        "engine=fsdp train.precision=bf16",
        pytest.param("engine=fsdp", marks=slow),
        pytest.param("engine=deepspeed engine.zero_stage=0", marks=slow_deepspeed),
        pytest.param("engine=deepspeed engine.zero_stage=1 train.precision=bf16", marks=slow_deepspeed),
        pytest.param("engine=deepspeed engine.zero_stage=2", marks=slow_deepspeed),
    ],
)
def test_two_steps_and_two_equal_four(tmp_path, base, settings):
    balanced = ("moe.bias_update_rate=0.01", "moe.aux_loss_weight=0.1", "moe.aux_loss_scope=global_batch")
    common = (*ADAPTERS, *balanced, "lora.dropout=0.2", "parallel.ep=2", "train.steps=4", *settings.split())
    whole, parts = (Job(tmp_path / name, *common, model=[f"model={base}"]) for name in ("whole", "parts"))
    whole.run(ranks=2)
    parts.run("train.steps=2", ranks=2)
    parts.run(ranks=2)
    assert (parts.metric("loss"), parts.metric("grad_norm")) == (whole.metric("loss"), whole.metric("grad_norm"))
    torch.testing.assert_close(parts.tensors(), whole.tensors(), rtol=0, atol=0)
    assert all(tensor.any() for tensor in whole.weights().values())


@pytest.fixture(scope="module")
def finished(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("finished")
    shutil.copytree(base, folder / "base")
    job = Job(folder / "run", *ADAPTERS, "train.eval_every=3", model=[f"model={folder / 'base'}"])
    job.run()
    return job


@pytest.fixture
def job(tmp_path, finished):
    """A copy of a run at step 3, and of its base."""
    for name in ("run", "base"):
        shutil.copytree(finished.folder.parent / name, tmp_path / name)
    job = Job(tmp_path / "run", *ADAPTERS, "train.steps=4", model=[f"model={tmp_path / 'base'}"])
    assert f"The frozen weights are {tmp_path / 'base'}" in job.run()[0].output
    return job


@pytest.mark.parametrize("layouts", [[(2, 2), (1, 1)], pytest.param([(2, 1), (4, 2), (4, 4)], marks=slow)], ids=str)
def test_fsdp_goes_on_in_any_layout(tmp_path, base, layouts):
    whole, parts = (Job(tmp_path / n, *ADAPTERS, *LIKE_SGD, model=[f"model={base}"]) for n in ("whole", "parts"))
    whole.run(f"train.steps={len(layouts)}")
    for step, (ranks, ep) in enumerate(layouts, 1):
        parts.run(f"train.steps={step}", f"parallel.ep={ep}", ranks=ranks)
    assert parts.metric("loss") == pytest.approx(whole.metric("loss"), rel=1e-6)
    torch.testing.assert_close(parts.tensors(), whole.tensors(), rtol=0, atol=1e-5)


def test_the_base_may_move_but_not_change(tmp_path, job, capsys):
    want, moved = logits(export(job)), tmp_path / "moved"
    (tmp_path / "base").rename(moved)
    assert "name their new place with model=FOLDER" in job.error("train.steps=5")
    assert "--base" in refusal(capsys, job)
    assert torch.equal(logits(export(job, f"--base={moved}")), want)

    weights = load_file(moved / "model.safetensors")
    row = weights["model.layers.1.mlp.experts.3.down_proj.weight"][7]
    row[:2] = row[:2].flip(0)  # which no plain sum would notice
    shutil.copytree(moved, tmp_path / "base")
    save_file(weights, tmp_path / "base" / "model.safetensors")
    assert "are not those that" in job.error("train.steps=5")
    assert "are not those that" in refusal(capsys, job, "--adapter")

    job.settings = (f"model={moved}", *job.settings[1:])
    job.run("train.steps=5", "train.eval_every=1")
    assert job.metric("eval_loss")[-1] == held_out_loss(export(job, "--adapter"), job)


def test_other_adapters_contradict_a_checkpoint(job):
    line = job.error("train.steps=5", "lora.rank=4", "lora.dropout=0.1", "checkpoint.allow_changes=[lora.rank]")
    assert "lora.dropout was 0.0 and is 0.1; lora.rank was 3 and is 4" in line


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_a_new_run_goes_on_with_another_runs_adapters(tmp_path, finished, engine):
    new = Job(tmp_path / "new", f"engine={engine}", "optimizer.lr=0", model=[f"model={finished.folder}"])
    assert "has adapters with lora.rank=3, not 4" in new.error("lora.rank=4")
    new.run("train.steps=1")
    new.run("train.steps=2", "train.eval_every=1")
    assert new.metric("eval_loss")[-1] == pytest.approx(finished.metric("eval_loss")[-1], rel=1e-6)
    torch.testing.assert_close(new.weights(), finished.weights(), rtol=0, atol=0)


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_a_run_as_the_base_is_copied_once_and_keeps_its_selection_bias(tmp_path, capsys, engine):
    first = Job(tmp_path / "first", "moe.bias_update_rate=0.05", "train.eval_every=3")
    first.run()
    settings = ("lora.rank=2", f"engine={engine}", "moe.bias_update_rate=0", "optimizer.lr=0", "train.eval_every=1")
    job, want = Job(tmp_path / "run", *settings, model=[f"model={first.folder}"]), first.metric("eval_loss")[-1]
    job.run("train.steps=1")
    shutil.rmtree(first.folder)
    job.run("train.steps=2")
    assert job.metric("eval_loss") == pytest.approx([want] * 2, rel=1e-6)
    assert "cannot hold selection_bias" in refusal(capsys, job, "--adapter")


@slow
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("origin", ["preset", "upcycled"])
def test_weights_that_are_in_no_file_are_saved_once_and_move_with_the_run(tmp_path, engine, origin):
    save_stock(tmp_path / "dense", LlamaConfig(**SIZES, intermediate_size=32, tie_word_embeddings=True))
    upcycled = [f"model={tmp_path / 'dense'}", "model.upcycle=true", "moe.num_experts=4", "moe.top_k=2"]
    model = {"model": upcycled} if origin == "upcycled" else {}
    settings = (f"engine={engine}", "parallel.ep=2", "train.eval_every=3")
    full, job = Job(tmp_path / "full", *settings, **model), Job(tmp_path / "run", *settings, *ADAPTERS, **model)
    full.run("train.steps=1", ranks=2)
    assert ("frozen weights are random" in job.run("train.steps=1", ranks=2)[0].output) == (origin == "preset")
    assert job.metric("loss") == pytest.approx(full.metric("loss"), rel=1e-6)

    shutil.rmtree(tmp_path / "dense")
    job.folder = job.folder.rename(tmp_path / "moved")
    job.run(f"run.dir={job.folder}", ranks=2)
    assert all("lora" in key for key in job.weights())
    assert_exports_have_the_jobs_loss(job)


@slow
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in ("qwen3_next", "qwen3_5_moe_text")])
def test_every_family_trains_and_exports(tmp_path, family):
    build(family, vocab_size=259).save_pretrained(tmp_path / "base")
    load_tokenizer(DataConfig()).save_pretrained(tmp_path / "base")
    settings = ("lora=experts_and_attention", "lora.rank=2", "optimizer.lr=0.01", "parallel.ep=2", "train.eval_every=1")
    job = Job(tmp_path / "run", *settings, model=[f"model={tmp_path / 'base'}"])
    job.run(ranks=2)
    assert job.metric("eval_loss")[-1] < job.metric("eval_loss")[0]
    assert_exports_have_the_jobs_loss(job)


def report_dtypes(found):
    before(
        Loop, "run", lambda loop, *_: found.extend((p.requires_grad, p.dtype) for p in loop.engine.model.parameters())
    )


def test_in_bf16_only_the_adapters_are_fp32(tmp_path, base, finished):
    job = Job(tmp_path / "run", *ADAPTERS, "train.precision=bf16", model=[f"model={base}"])
    assert set(job.run(patch=report_dtypes)[0].found) == {(True, torch.float32), (False, torch.bfloat16)}
    assert job.metric("loss") == pytest.approx(finished.metric("loss"), rel=1e-2)
    assert export(job).dtype == torch.float32
    assert export(job, "--dtype=bfloat16").dtype == torch.bfloat16


def test_an_adapter_is_refused_if_it_would_route_otherwise(tmp_path, base, capsys):
    job = Job(tmp_path / "run", "lora.rank=2", "moe.top_k=3", "train.eval_every=3", model=[f"model={base}"])
    job.run()
    assert "cannot hold top_k=3" in refusal(capsys, job, "--adapter")
    assert job.metric("eval_loss")[-1] == held_out_loss(export(job), job)


@slow
def test_an_adapter_is_refused_if_it_would_lose_a_familys_own_selection_bias(tmp_path, capsys):
    build("glm4_moe", vocab_size=259).save_pretrained(tmp_path / "base")
    load_tokenizer(DataConfig()).save_pretrained(tmp_path / "base")
    settings = ("lora.rank=2", "moe.bias_update_rate=0.05", "train.eval_every=3")
    job = Job(tmp_path / "run", *settings, model=[f"model={tmp_path / 'base'}"])
    job.run()
    assert "would lose model.layers.1.mlp.gate.e_score_correction_bias" in refusal(capsys, job, "--adapter")
    assert job.metric("eval_loss")[-1] == held_out_loss(export(job), job)
    assert job.metric("eval_loss")[-1] != held_out_loss(export(job, "--adapter", "--drop=selection_bias"), job)


def test_a_full_run_has_no_adapter_to_export(tmp_path, capsys):
    job = Job(tmp_path / "run", "train.steps=1")
    job.run()
    assert "lora" not in json.loads(next(job.folder.glob("checkpoints/*/checkpoint.json")).read_text())
    assert "is for LoRA runs" in refusal(capsys, job, "--adapter")
    assert "lora.rank was None and is 2" in job.error("lora.rank=2")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("lora.alpha=4", "need lora.rank"),
        ("lora.adapter=nowhere", "lora.adapter must be a folder with a PEFT adapter"),
        ("lora.rank=2 lora.modules=[query]", "(embed_tokens, gate, k_proj, lm_head"),
    ],
)
def test_bad_settings_are_one_line(tmp_path, base, settings, message):
    assert message in Job(tmp_path / "run", model=[f"model={base}"]).error(*settings.split())
