"""What is particular to DeepSpeed: its set-ups, its optimizers, its checkpoints and its launcher."""

import dataclasses
import json
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import moe_layer
from moe_layer import MoELayer
from tests.parallel.harness import CONFIG, Case, H, assemble, deepspeed_config, local_parts, needs_deepspeed
from tests.parallel.test_parity import FULL_STEP, check
from tests.ranks import free_port, run_ranks

pytestmark = needs_deepspeed


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"zero_optimization": {"stage": 3}}, "stage=3 .* moe_layer.parallelize"),
        ({"zero_optimization": {"stage": 1, "contiguous_gradients": False}}, "contiguous_gradients=false .* true"),
        ({"zero_optimization": {"stage": 2, "reduce_scatter": False}}, "reduce_scatter=false .* true"),
        ({"bf16": {"enabled": True}}, "out of the norm; use stage 1"),
        ({"fp16": {"enabled": True}, "gradient_clipping": 0.5}, "out of the norm; use stage 1"),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, "some ranks only"),
        ({"tensor_parallel": {"autotp_size": 2}}, "tensor_parallel would regroup"),
        ({"expert_parallel": {"enabled": True}}, "expert_parallel would regroup"),
        ({"use_data_before_expert_parallelism": True}, "would regroup"),
        ({"checkpoint": {"load_universal": True}}, "load_module_only=True"),
        ({"data_types": {"buffer_dtype": "bf16"}}, "selection bias"),
    ],
)
def test_silently_wrong_set_ups_are_refused_with_an_alternative(config, reason, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    layer = MoELayer(dataclasses.replace(CONFIG, bias_update_rate=0.1))
    for given in (config, tmp_path / "config.json"):
        with pytest.raises(ValueError, match=reason):
            moe_layer.deepspeed.initialize(layer, config=given)


def test_a_ready_made_scheduler_and_a_used_optimizer_are_refused():
    layer = MoELayer(CONFIG)
    optimizer = torch.optim.Adam(layer.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match=r"lr_scheduler .* pass a function"):
        moe_layer.deepspeed.initialize(layer, config={}, optimizer=optimizer, lr_scheduler=scheduler)
    layer(torch.ones(1, H)).sum().backward()
    optimizer.step()
    with pytest.raises(ValueError, match="optimizer already has state"):
        moe_layer.deepspeed.initialize(layer, config={}, optimizer=optimizer)


def test_bf16_and_other_accepted_settings_match():
    dense = dataclasses.replace(FULL_STEP, steps=1).but(top_k=8)  # rounding cannot change the choice
    bf16 = {"bf16": {"enabled": True}}
    check("zero0", 4, {"bf16": (2, dataclasses.replace(dense, deepspeed=bf16, max_norm=torch.inf))}, tolerance=0.03)
    runs = {"bf16": bf16, "fp32 accumulation": bf16 | {"data_types": {"grad_accum_dtype": "fp32"}}}
    check("zero1", 4, {k: (2, dataclasses.replace(dense, deepspeed=v)) for k, v in runs.items()}, tolerance=0.03)
    runs = {
        "overlap": {"zero_optimization": {"overlap_comm": True, "round_robin_gradients": True}},
        "offload": {
            "zero_optimization": {"offload_optimizer": {"device": "cpu"}},
            "zero_force_ds_cpu_optimizer": False,
        },
    }
    check("zero2", 4, {k: (2, dataclasses.replace(FULL_STEP, deepspeed=v)) for k, v in runs.items()})


def take_step(engine, step):
    x, target = Case().batch(step, 0, dist.get_rank())
    engine.backward((engine(x) - target).square().mean())
    engine.step()


def settings_by_parameter(source):
    model, config = Case().model(), deepspeed_config(0)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 2], "weight_decay": 0.1, "name": "same"},
        {"params": [p for p in model.parameters() if p.ndim <= 2], "weight_decay": 0.0, "name": "same"},
    ]
    given = {"optimizer": torch.optim.AdamW(groups, lr=1.0)}
    if source == "config":
        config["optimizer"] = {"type": "AdamW", "params": {"lr": 1.0, "torch_adam": True}}
        given = {"model_parameters": groups}
    engine, optimizer, _, _ = moe_layer.deepspeed.initialize(
        model, ep_size=2, config=config, lr_scheduler=lambda o: torch.optim.lr_scheduler.StepLR(o, 1), **given
    )
    take_step(engine, 0)
    with pytest.raises(ValueError, match="clips for itself"):
        moe_layer.clip_grad_norm_(model.parameters(), 1.0)
    with pytest.raises(RuntimeError, match="rank 0's experts alone"):
        engine.save_16bit_model("unused")
    settings = {p: (group["weight_decay"], group["lr"]) for group in optimizer.param_groups for p in group["params"]}
    return {(p.ndim > 2, *settings[p], len(optimizer.state[p])) for p in model.parameters()}


@pytest.mark.parametrize("source", ["object", "config"])
def test_experts_keep_their_groups_settings_and_follow_the_scheduler(source):
    assert run_ranks(settings_by_parameter, 2, source) == [{(True, 0.1, 0.1, 3), (False, 0.0, 0.1, 3)}] * 2


def adam_engine(stage, ep_size, frozen, seed):
    model = Case(frozen=frozen).model()
    for parameter in model.parameters():
        parameter.data += seed
    engine, *_ = moe_layer.deepspeed.initialize(
        model, ep_size=ep_size, config=deepspeed_config(stage), optimizer=lambda groups: torch.optim.Adam(groups, 0.01)
    )
    return engine


def save_and_resume(folder, stage, frozen):
    first, second = (adam_engine(stage, 2, frozen, seed) for seed in (0, 1))
    take_step(first, 0)
    first.save_checkpoint(folder, client_state={"note": 1})
    saved = local_parts(first.module)
    _, client_state = second.load_checkpoint(folder)
    assert client_state["note"] == 1
    for engine in (first, second):
        take_step(engine, 1)
    return saved, local_parts(first.module), local_parts(second.module)


def load_elsewhere(folder, stage, frozen, ep_size):
    engine = adam_engine(stage, ep_size, frozen, seed=1)
    with pytest.raises(ValueError, match=r"ep_size=2 on 2 ranks.*load_module_only=True"):
        engine.load_checkpoint(folder)
    engine.load_checkpoint(folder, load_module_only=True)
    loaded = local_parts(engine.module)
    take_step(engine, 1)
    return loaded, local_parts(engine.module)


@pytest.mark.parametrize(("stage", "frozen", "ranks", "ep"), [(0, (), 2, 1), (1, (), 4, 4), (2, (".experts.",), 4, 2)])
def test_its_checkpoint_resumes_in_its_layout_and_gives_weights_to_any(stage, frozen, ranks, ep, tmp_path):
    saved, unbroken, resumed = map(assemble, zip(*run_ranks(save_and_resume, 2, tmp_path, stage, frozen), strict=True))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    loaded, stepped = map(assemble, zip(*run_ranks(load_elsewhere, ranks, tmp_path, stage, frozen, ep), strict=True))
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    torch.testing.assert_close(stepped, saved, rtol=0, atol=0.011)  # the master weights were loaded too


SCRIPT = """
import argparse, pathlib, torch, moe_layer
parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int)
args = parser.parse_args()
layer = moe_layer.MoELayer(moe_layer.MoEConfig(8, 8, 4, 2))
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
engine, *_ = moe_layer.deepspeed.initialize(layer, ep_size=2, config=config, optimizer=torch.optim.AdamW, args=args)
engine.backward(engine(torch.randn(5, 8)).sum())
engine.step()
pathlib.Path(f"{args.local_rank}.norm").write_text(str(float(engine.get_global_grad_norm())))
"""


@pytest.mark.slow
def test_its_own_launcher_starts_the_ranks(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--num_accelerators", "2"]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", str(free_port())]
    subprocess.run([*launcher, "script.py"], cwd=tmp_path, env={**os.environ, "DS_ACCELERATOR": "cpu"}, check=True)
    assert float((tmp_path / "0.norm").read_text()) == float((tmp_path / "1.norm").read_text()) > 0


def through_the_state_dict(folder):
    first, second, third = (adam_engine(1, 2, (), seed).module for seed in range(3))
    dcp.save(first.state_dict(), checkpoint_id=folder)
    whole = {key: torch.zeros_like(value) for key, value in Case().model().state_dict().items()}
    dcp.load(whole, checkpoint_id=folder)
    second.load_state_dict(first.state_dict())
    third.load_state_dict(whole)
    for model in (second, third):
        torch.testing.assert_close(list(model.parameters()), list(first.parameters()), rtol=0, atol=0)
    return whole


def test_the_state_dict_stands_for_all_experts(tmp_path):
    whole = run_ranks(through_the_state_dict, 2, tmp_path)[0]
    torch.testing.assert_close(whole, Case().model().state_dict(), rtol=0, atol=0)
