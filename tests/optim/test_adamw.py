"""The FSDP engine's optimizer, alone and in whole jobs."""

import copy
import math
from contextlib import ExitStack
from statistics import fmean

import pytest
import torch

from moe_layer.optim.adamw import ClippingAdamW
from moe_layer.train.settings.config import Config, EngineConfig, ModelConfig, OptimizerConfig, check
from tests.train.jobs import Job
from tests.train.launchers import PYTHON, TRAIN, Process, metric

LEAN = "optimizer.precision=lean"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("max_norm", [None, 3.0])
def test_it_clips_and_steps_as_torch_does_and_skips_a_norm_that_is_not_finite(max_norm, device):
    ours = torch.nn.Linear(5, 7, device=device)
    theirs = copy.deepcopy(ours)

    def groups(model):
        return [{"params": [model.weight], "weight_decay": 0.5}, {"params": [model.bias], "weight_decay": 0.0}]

    optimizer = ClippingAdamW(groups(ours), OptimizerConfig(lr=0.1, eps=0.1, max_grad_norm=max_norm))
    oracle = torch.optim.AdamW(groups(theirs), lr=0.1, betas=(0.9, 0.95), eps=0.1)
    for size in (0.1, 10, math.inf, 1, math.nan, 5):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = size * torch.randn_like(mine)
            other.grad = mine.grad.clone()
        optimizer.step(torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm or math.inf))
        if math.isfinite(size):
            oracle.step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("engine", "betas", "message"),
    [(EngineConfig("deepspeed", 1), [0.9, 0.95], "engine must be fsdp"), (EngineConfig(), [0.99, 0.95], "betas")],
)
def test_what_lean_cannot_do_is_refused(engine, betas, message):
    optimizer = OptimizerConfig(betas=betas, precision="lean")
    with pytest.raises(ValueError, match=f"{message}.* for optimizer.precision=lean"):
        check(Config(model=ModelConfig(architecture="mixtral"), engine=engine, optimizer=optimizer), 1)


def test_a_lean_job_resumes_exactly_and_in_another_layout(tmp_path):
    whole, parts = (Job(tmp_path / name, LEAN, "parallel.ep=2", "train.steps=4") for name in ("whole", "parts"))
    whole.run(ranks=2)
    parts.run("train.steps=2", ranks=2)
    parts.run(ranks=2)
    saved = whole.tensors()
    torch.testing.assert_close(parts.tensors(), saved, rtol=0, atol=0)
    state = sum(tensor.nbytes for key, tensor in saved.items() if key.startswith("optimizer.") and tensor.ndim)
    assert state == 2 * sum(tensor.numel() for tensor in whole.weights().values())

    # A step's update is made from the moments before they are rounded, so here the layout does not show.
    whole.run("train.steps=5", ranks=2)
    parts.run("train.steps=5", "parallel.ep=1")
    torch.testing.assert_close(parts.weights(), whole.weights(), rtol=0, atol=1e-5)
    other = ("optimizer.precision=fp32", "checkpoint.allow_changes=[optimizer.precision]")
    assert "optimizer.precision was lean and is fp32" in parts.error("train.steps=6", "parallel.ep=1", *other)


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
    assert fmean(lean) == pytest.approx(fmean(fp32), rel=0.01)
