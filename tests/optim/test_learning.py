"""Muon against AdamW on `small`, each at its best learning rate. The two optimizers' sweeps share the GPU."""

from contextlib import ExitStack
from statistics import fmean

import pytest
from omegaconf import OmegaConf

from tests.train.launchers import PYTHON, TRAIN, Process, metric

STEPS = {"adamw": 400, "muon": 300}  # each with a whole schedule of its own
RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3)
COMMON = ("model=small", "moe=load_loss", "checkpoint.every=0", "train.eval_every=400", "wandb.mode=off")
COMMON += ("train.compile=false", "train.cuda_graphs=true", "train.micro_batch_size=32", "train.recompute=none")


def final_losses(folder, rates, seeds):
    """The held-out loss of each (optimizer, rate, seed), from a sweep for each optimizer over its `rates`."""
    folder.mkdir()
    with ExitStack() as stack:
        processes = []
        for name, steps in STEPS.items():
            swept = (f"optimizer.lr={','.join(map(str, rates[name]))}", f"train.seed={','.join(map(str, seeds))}")
            own = (f"optimizer.name={name}", f"train.steps={steps}", f"run.dir={folder / name}", *swept)
            command = [*PYTHON, TRAIN, "--multirun", *COMMON, *own, f"data.cache_dir={folder.parent / 'cache'}"]
            processes.append(stack.enter_context(Process(command, folder / f"{name}.log", OMP_NUM_THREADS="1")))
        for process in processes:
            process.finish()
    losses = {}
    for file in folder.glob("*/*/config.yaml"):
        config = OmegaConf.load(file)
        losses[config.optimizer.name, config.optimizer.lr, config.train.seed] = metric(file.parent, "eval_loss")[-1]
    return losses


@pytest.mark.gpu
@pytest.mark.slow
def test_muon_reaches_adamws_loss_in_three_quarters_of_the_steps(tmp_path):
    losses = final_losses(tmp_path / "rates", dict.fromkeys(STEPS, RATES), [0])
    print(losses, flush=True)
    best = {name: min(RATES, key=lambda rate, name=name: losses[name, rate, 0]) for name in STEPS}
    losses |= final_losses(tmp_path / "seeds", {name: [best[name]] for name in STEPS}, [1, 2])
    by_seed = {name: [losses[name, best[name], seed] for seed in range(3)] for name in STEPS}
    print(f"best rates {best}, held-out losses {by_seed}")
    assert fmean(by_seed["muon"]) <= fmean(by_seed["adamw"])
    assert best["adamw"] not in (RATES[0], RATES[-1]), "AdamW's best rate may lie outside RATES"
