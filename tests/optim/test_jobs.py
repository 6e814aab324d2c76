"""The optimizers in `train.py` and under `Trainer`."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from moe_layer import hf
from moe_layer.optim import AdamW, Muon
from moe_layer.train.engines import optimizers
from tests.hf import architectures
from tests.hf.tiny import VOCAB
from tests.optim.test_adamw import moving_at_every_look
from tests.ranks import run_ranks
from tests.train.jobs import ENGINES_IF_SLOW, Job

MUON = ("optimizer.name=muon", "optimizer.lr=0.003")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_muon_job_resumes_bit_for_bit_with_its_state_on_the_host_while_experts_move(tmp_path, device):
    settings = (*MUON, "parallel.ep=2", "parallel.rebalance_every=1", "train.steps=4", f"train.device={device}")
    settings += ("train.compile=false", "train.cuda_graphs=false", "model.config.head_dim=16")
    whole, parts = (Job(tmp_path / name, *settings) for name in ("whole", "parts"))
    options = {"ranks": 2, "patch": moving_at_every_look, "device": device}
    whole.run("optimizer.offload=false", **options)
    parts.run("train.steps=2", "optimizer.offload=true", **options)
    parts.run("optimizer.offload=true", **options)
    saved = whole.tensors()
    torch.testing.assert_close(parts.tensors(), saved, rtol=0, atol=0)
    assert {"optimizer.model.layers.0.mlp.experts.down_proj.momentum", "optimizer.lm_head.weight.exp_avg"} <= set(saved)


@pytest.mark.slow
def test_a_muon_job_is_the_same_in_every_layout(tmp_path):
    alone, *others = (Job(tmp_path / f"ep-{ep}", *MUON, f"parallel.ep={ep or 1}") for ep in (0, 1, 2, 4))
    alone.run()
    for job in others:
        job.run(ranks=4)
        assert job.metric("loss") == pytest.approx(alone.metric("loss"), abs=1e-5)
        torch.testing.assert_close(job.weights(), alone.weights(), rtol=0, atol=1e-4)
        print(max(float((job.weights()[key] - each).abs().max()) for key, each in alone.weights().items()))


@pytest.mark.parametrize("engine", ENGINES_IF_SLOW)
def test_frozen_parameters_stay_and_a_group_follows_the_schedule_at_its_own_rate(tmp_path, engine):
    settings = ("train.freeze=[routers,layers.0.mlp.experts]", "optimizer.groups={norms: {lr: 0.1}}", "parallel.ep=2")
    settings += ("optimizer.lr=0.001", "optimizer.warmup_steps=4", "train.steps=2", "checkpoint.every=1")
    job = Job(tmp_path / "run", *settings, f"engine={engine}", "model.config.num_hidden_layers=2")
    job.run(ranks=2)
    first, second = job.weights(1), job.weights(2)
    frozen = {key for key in first if ".gate." in key or "layers.0.mlp.experts" in key}
    assert {key for key in first if torch.equal(first[key], second[key])} == frozen
    # AdamW's first step moves every element by the rate, which the warm-up has brought to a quarter.
    assert (first["model.model.norm.weight"] - 1).abs().max() == pytest.approx(0.025, rel=1e-3)


def little_host_memory(found):
    optimizers.free_host_memory = lambda: 1000


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("train.freeze=[rooters]", "train.freeze: 'rooters' matches no parameter that trains. Did you mean routers?"),
        ("optimizer.offload=true", "optimizer.offload needs 0.0 GiB of host memory on"),
    ],
)
def test_what_cannot_work_is_refused_before_the_first_step(tmp_path, settings, message):
    assert message in Job(tmp_path / "run", settings).error(patch=little_host_memory)


ROWS = [{"input_ids": row, "labels": row} for row in torch.randint(VOCAB, (8, 8), generator=torch.Generator())]


def trainer_for(base, folder, ep, kind=None, offload=False, **arguments):
    model = hf.from_pretrained(base, dtype=torch.bfloat16, **({"ep_size": ep} if ep else {}))
    arguments |= {"max_steps": 4, "save_steps": 2, "per_device_train_batch_size": 1, "use_cpu": True, "report_to": []}
    optimizer = kind and kind(model, lr=1e-3, precision="lean", offload=offload)
    return Trainer(model, TrainingArguments(folder, **arguments), train_dataset=ROWS, optimizers=(optimizer, None))


def whole_and_resumed(base, folder, ep, kind):
    states = []
    for checkpoint in (None, f"{folder}/checkpoint-2"):
        trainer = trainer_for(base, folder, ep, kind, offload=checkpoint is not None)
        trainer.train(resume_from_checkpoint=checkpoint)
        state = trainer.optimizer.optimizer.named_state() | trainer.model.state_dict()
        states.append({key: each.to_local() if hasattr(each, "to_local") else each for key, each in state.items()})
    torch.testing.assert_close(*states, rtol=0, atol=0)
    return {float(each) for key, each in states[1].items() if key.endswith(".step")}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    architectures.tiny("qwen3_moe", num_hidden_layers=1).save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.mark.parametrize(("ep", "kind"), [(None, AdamW), (None, Muon), (2, AdamW)])
def test_trainer_takes_them_and_resumes_a_bf16_model_bit_for_bit(base, tmp_path, ep, kind):
    assert run_ranks(whole_and_resumed, ep or 1, base, tmp_path, ep, kind, init_group=bool(ep))[0] == {4}


def refusals(base, folder):
    for name in ("adafactor", "adamw_8bit", "paged_lion_32bit"):
        with pytest.raises(ValueError, match=r'cannot train a sharded model.*optim\.AdamW\(model, precision="lean"\)'):
            trainer_for(base, folder, 2, optim=name).train()


def test_optimizers_that_cannot_hold_sharded_state_are_refused_with_the_remedy(base, tmp_path):
    run_ranks(refusals, 2, base, tmp_path)
