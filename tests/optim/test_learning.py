"""Muon against AdamW on `small`, each at its best learning rate. All runs of a round share the GPU."""

from contextlib import ExitStack
from statistics import fmean

import pytest

from tests.train.launchers import PYTHON, TRAIN, Process, metric

STEPS = {"adamw": 400, "muon": 300}  # each with a whole schedule of its own
RATES = (5e-4, 1e-3, 2e-3, 4e-3, 8e-3)
COMMON = ("model=small", "moe=load_loss", "checkpoint.every=0", "train.eval_every=400", "wandb.mode=off")
COMMON += ("train.compile=false", "train.cuda_graphs=false", "train.micro_batch_size=32", "train.recompute=none")


def final_losses(folder, runs):
    """The held-out loss of each (optimizer, rate, seed)."""
    folders = {run: folder / "-".join(map(str, run)) for run in runs}
    with ExitStack() as stack:
        processes = []
        for (name, rate, seed), run_dir in folders.items():
            own = (f"optimizer.name={name}", f"optimizer.lr={rate}", f"train.seed={seed}", f"train.steps={STEPS[name]}")
            command = [*PYTHON, TRAIN, *COMMON, *own, f"run.dir={run_dir}", f"data.cache_dir={folder / 'cache'}"]
            processes.append(stack.enter_context(Process(command, folder / f"{run_dir.name}.log", OMP_NUM_THREADS="1")))
        for process in processes:
            process.finish()
    return {run: metric(run_dir, "eval_loss")[-1] for run, run_dir in folders.items()}


@pytest.mark.gpu
@pytest.mark.slow
def test_muon_reaches_adamws_loss_in_three_quarters_of_the_steps(tmp_path):
    losses = final_losses(tmp_path, [(name, rate, 0) for name in STEPS for rate in RATES])
    print(losses, flush=True)
    best = {name: min(RATES, key=lambda rate, name=name: losses[name, rate, 0]) for name in STEPS}
    losses |= final_losses(tmp_path, [(name, best[name], seed) for name in STEPS for seed in (1, 2)])
    by_seed = {name: [losses[name, best[name], seed] for seed in range(3)] for name in STEPS}
    print(f"best rates {best}, held-out losses {by_seed}")
    assert fmean(by_seed["muon"]) <= fmean(by_seed["adamw"])
    assert best["adamw"] not in (RATES[0], RATES[-1]), "AdamW's best rate may lie outside RATES"
