"""The job computes what a plain loop over stock transformers does, in every layout."""

import json
import math

import pytest
import torch
import yaml
from transformers import AutoModelForCausalLM, LlamaConfig, Qwen3MoeConfig

from moe_layer.cli import main as moe_layer_command
from tests.train.jobs import ENGINES, ENGINES_IF_SLOW, Job, needs_deepspeed, slow_deepspeed
from tests.train.stock import LIKE_SGD, SIZES, data_of, plain_loss, save_stock

BALANCED = ("moe.aux_loss_weight=0.1", "moe.aux_loss_scope=global_batch", "moe.z_loss_weight=0.1")


@pytest.fixture(scope="module")
def plain_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    config = Qwen3MoeConfig(**SIZES, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    model = save_stock(folder / "model", config)
    data = data_of(Job(folder / "run"))
    decayed = [p for name, p in model.named_parameters() if name.endswith(("proj.weight", "_proj", "lm_head.weight"))]
    others = [p for p in model.parameters() if not any(p is q for q in decayed)]
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1)
    losses, norms = [], []
    for step, lr in enumerate((0.25, 0.5, 0.5 * (0.55 + 0.45 * math.cos(math.pi / 4))), 1):
        loss = plain_loss(model, data.batch(step))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.9).item())
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
    assert min(norms) < 1.9 < max(norms)  # so some steps are clipped
    return folder / "model", model, losses, norms, plain_loss(model, data.held_out()).item()


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, "train.micro_batch_size=8"),
        (1, "train.loss=logits"),
        (2, "parallel.ep=2"),
        (2, "parallel.ep=1 train.activation_checkpointing=true"),
        pytest.param(4, "parallel.ep=2 train.micro_batch_size=1", marks=pytest.mark.slow),
        pytest.param(2, "parallel.ep=2 engine=deepspeed engine.zero_stage=0", marks=slow_deepspeed),
        pytest.param(2, "parallel.ep=2 engine=deepspeed train.activation_checkpointing=true", marks=needs_deepspeed),
        pytest.param(4, "parallel.ep=2 engine=deepspeed engine.zero_stage=2", marks=slow_deepspeed),
    ],
)
def test_fine_tuning_equals_a_plain_loop(tmp_path, plain_run, ranks, settings):
    folder, model, losses, norms, held_out_loss = plain_run
    job = Job(tmp_path / "run", *LIKE_SGD, *settings.split(), "train.eval_every=2", model=[f"model={folder}"])
    job.settings += ("optimizer.max_grad_norm=1.9",)
    job.run(ranks=ranks)

    assert job.metric("step") == [1, 2, 3]
    assert job.metric("loss") == pytest.approx(losses, rel=1e-5)
    assert job.metric("grad_norm") == pytest.approx(norms, rel=1e-5)
    # Five held-out sequences leave some ranks with nothing but padding.
    assert job.metric("eval_loss")[-1] == pytest.approx(held_out_loss, rel=1e-5)
    expected = {f"model.{key}": tensor for key, tensor in model.state_dict().items()}
    torch.testing.assert_close(job.weights(), expected, rtol=0, atol=1e-5)


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("one") / "run", *LIKE_SGD, *BALANCED, "moe.bias_update_rate=0.01")
    job.run("train.micro_batch_size=8")
    return job


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("ranks", "ep"), [(2, 2), pytest.param(4, 4, marks=pytest.mark.slow)])
def test_pretraining_with_balancing_is_the_same_in_every_layout(tmp_path, one_process, engine, ranks, ep):
    job = Job(tmp_path / "run", *LIKE_SGD, *BALANCED, "moe.bias_update_rate=0.01", f"engine={engine}")
    job.run(f"parallel.ep={ep}", "train.micro_batch_size=1", ranks=ranks)
    for name in ("loss", "grad_norm"):
        assert job.metric(name) == pytest.approx(one_process.metric(name), rel=1e-5)
    torch.testing.assert_close(job.weights(), one_process.weights(), rtol=0, atol=1e-5)


def test_auxiliary_losses_train_but_are_not_in_the_logged_loss(tmp_path, one_process):
    job = Job(tmp_path / "run", *LIKE_SGD, "train.steps=1")
    job.run()
    assert job.metric("loss")[0] == pytest.approx(one_process.metric("loss")[0], rel=1e-6)
    assert job.metric("grad_norm")[0] != pytest.approx(one_process.metric("grad_norm")[0], rel=1e-4)


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_bf16_follows_fp32(tmp_path, one_process, engine):
    job = Job(tmp_path / "run", *LIKE_SGD, *BALANCED, "moe.bias_update_rate=0.01", f"engine={engine}")
    job.run("train.precision=bf16", "parallel.ep=2", ranks=2)
    assert job.metric("loss") == pytest.approx(one_process.metric("loss"), rel=2e-3)
    assert job.metric("loss") != pytest.approx(one_process.metric("loss"), rel=1e-6)
    assert job.tensors()["model.model.layers.0.mlp.gate.selection_bias"].dtype == torch.float32


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_an_upcycled_model_starts_at_the_dense_loss_resumes_and_exports(tmp_path, engine):
    dense = save_stock(tmp_path / "dense", LlamaConfig(**SIZES, intermediate_size=32, tie_word_embeddings=True))
    model = [f"model={tmp_path / 'dense'}", "model.upcycle=true", "moe.num_experts=8", "moe.top_k=4"]
    job = Job(tmp_path / "run", "moe.intermediate_size=16", "parallel.ep=2", f"engine={engine}", model=model)
    job.run("train.steps=1", ranks=2)
    job.run("train.steps=2", "train.eval_every=1", ranks=2)
    data = data_of(job)
    assert job.metric("loss")[0] == pytest.approx(plain_loss(dense, data.batch(1)).item(), rel=1e-5)

    assert not moe_layer_command(["export", str(job.folder), str(tmp_path / "exported")])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert (exported.config.num_local_experts, exported.config.intermediate_size) == (8, 16)
    assert job.metric("eval_loss")[1] == pytest.approx(plain_loss(exported, data.held_out()).item(), rel=1e-5)


def test_pretrained_false_takes_only_the_architecture(tmp_path, plain_run):
    folder, _, losses, *_ = plain_run
    model = [f"model={folder}", "model.pretrained=false", "model.config.num_hidden_layers=1", "moe.num_experts=6"]
    job = Job(tmp_path / "run", "train.steps=1", "model.config.initializer_range=0.01", model=model)
    job.run()
    assert job.metric("loss")[0] == pytest.approx(math.log(259), abs=0.05) != losses[0]
    experts = {key: tensor.shape for key, tensor in job.weights().items() if key.endswith("down_proj")}
    assert experts == {"model.model.layers.0.mlp.experts.down_proj": (6, 32, 16)}


def test_the_run_folder_records_the_job(tmp_path):
    job = Job(tmp_path / "my run, [é] ${x}", "train.profile_step=2", "train.micro_batch_size=null")
    job.settings = tuple(setting.replace("${", r"\${") for setting in job.settings)  # or Hydra would interpolate
    first, second = job.run(ranks=2, hydra=True)

    settings = yaml.safe_load((job.folder / "config.yaml").read_text())
    assert (settings["train"]["micro_batch_size"], settings["train"]["precision"]) == (4, "fp32")
    versions = json.loads((job.folder / "versions.json").read_text())
    assert (versions["torch"].split("+")[0], versions["ranks"]) == (torch.__version__.split("+")[0], 2)
    events = json.loads((job.folder / "trace-step-2.json").read_text())["traceEvents"]
    assert any("AdamW" in event.get("name", "") for event in events)
    assert "step 3/3" in first.output
    # Whichever rank gets the cache's lock tokenises, and says so.
    assert [line for line in second.output.splitlines() if not line.startswith("Tokenising ")] == []

    job.settings = ("--config-path", str(job.folder))
    assert "already at step 3" in job.run(hydra=True)[0].output


def test_other_settings_in_a_folder_with_no_checkpoint_keep_the_earlier_metrics(tmp_path):
    job = Job(tmp_path / "run", "checkpoint.every=0")
    job.run()
    job.run("train.steps=1")
    assert job.metric("step") == [1]
    (earlier,) = job.folder.glob("metrics.before-*.jsonl")
    assert len(earlier.read_text().splitlines()) == 3
    assert not (job.folder / "checkpoints").exists()
