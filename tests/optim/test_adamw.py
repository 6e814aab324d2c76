"""`optim.AdamW`, alone and in whole jobs."""

import copy
import io
import math
import sys
from contextlib import ExitStack
from statistics import fmean

import pytest
import torch
from torch import nn

from moe_layer.optim import AdamW
from moe_layer.train.settings.checks import check
from moe_layer.train.settings.config import Config, EngineConfig, ModelConfig, OptimizerConfig
from tests.train.jobs import Job
from tests.train.launchers import PYTHON, TRAIN, Process, metric

LEAN = "optimizer.precision=lean"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def give_gradients(*models, size=1.0):
    for parameters in zip(*(model.parameters() for model in models), strict=True):
        grad = size * torch.randn_like(parameters[0])
        for parameter in parameters:
            parameter.grad = grad.to(parameter.dtype, copy=True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("max_norm", [None, 3.0])
def test_it_clips_and_steps_as_torch_does_and_skips_a_norm_that_is_not_finite(max_norm, dtype, device):
    ours = nn.Conv2d(5, 7, 2, device=device, dtype=dtype).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizer = AdamW(ours, lr=0.1, eps=0.1, max_grad_norm=max_norm, weight_decay=0.5)
    groups = [{"params": [theirs.weight], "weight_decay": 0.5}, {"params": [theirs.bias], "weight_decay": 0.0}]
    oracle = torch.optim.AdamW(groups, lr=0.1, betas=(0.9, 0.95), eps=0.1)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(each, 0.1, total_steps=8) for each in (optimizer, oracle)]
    for size in (0.1, 10, math.inf, 1, math.nan, 5):
        give_gradients(ours, theirs, size=size)
        optimizer.step()
        norm = float(nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or math.inf))
        if math.isfinite(size):
            oracle.step()
            assert optimizer.read_grad_norm() == float(optimizer.grad_norm) == pytest.approx(norm)
        for scheduler in schedulers:
            scheduler.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=10 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("precision", ["fp32", "lean"])
def test_a_state_dict_continues_a_bf16_model_bit_for_bit(precision, offload, device):
    model = nn.Linear(50, 7, device=device, dtype=torch.bfloat16)
    optimizer = AdamW(model, lr=1e-5, precision=precision)
    give_gradients(model)
    optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = copy.deepcopy(model)
    second = AdamW(resumed, lr=1.0, precision=precision, offload=offload)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True))
    for _ in range(3):
        give_gradients(model, resumed)
        optimizer.step()
        second.step()
    ours, theirs = second.named_state() | resumed.state_dict(), optimizer.named_state() | model.state_dict()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_device=False)
    with pytest.raises(ValueError, match="state dict's precision"):
        AdamW(model, precision={"lean": "fp32", "fp32": "lean"}[precision]).load_state_dict(optimizer.state_dict())


def test_updates_below_bf16s_resolution_add_up():
    model = nn.RMSNorm(4, dtype=torch.bfloat16)
    optimizer = AdamW(model, lr=1e-3)
    model.weight.grad = torch.ones_like(model.weight)
    for _ in range(125):
        optimizer.step()
    assert model.weight.tolist() == [0.875] * 4


def test_mistakes_are_named():
    model = nn.Linear(2, 2, bias=False)
    with pytest.raises(ValueError, match="and not its parameters"):
        AdamW(model.parameters())
    with pytest.raises(ValueError, match="precision must be one of"):
        AdamW(model, precision="bf16")
    optimizer = AdamW(model)
    model.weight = nn.Parameter(torch.ones(2, 2))
    give_gradients(model)
    with pytest.raises(RuntimeError, match="after parallelize"):
        optimizer.step()


@pytest.mark.parametrize(
    ("engine", "betas", "message"),
    [(EngineConfig("deepspeed", 1), [0.9, 0.95], "engine must be fsdp"), (EngineConfig(), [0.99, 0.95], "betas")],
)
def test_what_lean_cannot_do_is_refused(engine, betas, message):
    optimizer = OptimizerConfig(betas=betas, precision="lean")
    with pytest.raises(ValueError, match=f"{message}.* for optimizer.precision=lean"):
        check(Config(model=ModelConfig(architecture="mixtral"), engine=engine, optimizer=optimizer), 1)


def moving_at_every_look(found):
    sys.modules["moe_layer.parallel.rebalancing.rebalance"].even_out = lambda load, slots, _: (slots + 1) % len(slots)


def test_a_lean_job_resumes_exactly_and_in_another_layout(tmp_path):
    whole, parts = (Job(tmp_path / name, LEAN, "parallel.ep=2", "train.steps=4") for name in ("whole", "parts"))
    whole.run(ranks=2)
    parts.run("train.steps=2", ranks=2)
    parts.run(ranks=2)
    saved = whole.tensors()
    torch.testing.assert_close(parts.tensors(), saved, rtol=0, atol=0)
    state = sum(tensor.nbytes for key, tensor in saved.items() if key.startswith("optimizer.") and tensor.ndim)
    assert state == 2 * sum(tensor.numel() for tensor in whole.weights().values())

    whole.run("train.steps=6", ranks=2)
    parts.run("train.steps=6", "parallel.ep=1")
    assert parts.metric("loss") == pytest.approx(whole.metric("loss"), abs=1e-5)
    other = ("optimizer.precision=fp32", "checkpoint.allow_changes=[optimizer.precision]")
    assert "optimizer.precision was lean and is fp32" in parts.error("train.steps=7", "parallel.ep=1", *other)


@pytest.mark.slow
def test_a_lean_job_has_the_same_losses_in_every_layout(tmp_path):
    settings = (LEAN, "train.steps=12", "optimizer.lr=0.003", "optimizer.schedule_steps=12")
    alone, replicas, moving = (Job(tmp_path / name, *settings) for name in ("alone", "replicas", "moving"))
    alone.run()
    replicas.run("parallel.ep=2", ranks=4)
    moving.run("parallel.ep=2", "parallel.rebalance_every=1", ranks=2, patch=moving_at_every_look)
    for job in (replicas, moving):
        print(max(abs(a - b) for a, b in zip(job.metric("loss"), alone.metric("loss"), strict=True)))
        assert job.metric("loss") == pytest.approx(alone.metric("loss"), abs=1e-5)


@pytest.mark.gpu
@pytest.mark.slow
def test_lean_learns_as_well_as_fp32(tmp_path):
    """On average, because two runs of one seed can end more than 1% apart."""
    common = ("model=small", "moe=load_loss", "train.steps=400", "train.eval_every=400", "checkpoint.every=0")
    common += ("train.compile=false", "train.cuda_graphs=false", f"data.cache_dir={tmp_path / 'cache'}")
    runs = {(precision, seed): tmp_path / f"{precision}-{seed}" for precision in ("fp32", "lean") for seed in range(3)}
    with ExitStack() as stack:
        processes = []
        for (precision, seed), folder in runs.items():
            own = (f"optimizer.precision={precision}", f"train.seed={seed}", f"run.dir={folder}")
            command = [*PYTHON, TRAIN, *common, *own]
            processes.append(stack.enter_context(Process(command, folder.with_suffix(".log"), OMP_NUM_THREADS="1")))
        for process in processes:
            process.finish()
    fp32, lean = ([metric(runs[each, seed], "eval_loss")[-1] for seed in range(3)] for each in ("fp32", "lean"))
    print(f"held-out loss: fp32 {fp32}, lean {lean}, {fmean(lean) / fmean(fp32) - 1:+.2%}")
    assert 0.95 < fmean(lean) / fmean(fp32) < 1.01  # The seeds end 9% apart, so three of them can be lucky.
