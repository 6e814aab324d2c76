"""A tiny training loop around the monitor."""

import json

import torch
from torch import nn

import moe_layer
from moe_layer.train.monitor import Monitor
from moe_layer.train.monitor.metrics_file import Sample

CPU = torch.device("cpu")
H, I, E, K, T = 16, 8, 4, 2, 24


def tiny_model(device=CPU, **settings):
    config = moe_layer.MoEConfig(
        hidden_size=H, intermediate_size=I, num_experts=E, top_k=K, backend="torch", **settings
    )
    return nn.Sequential(*(moe_layer.MoELayer(config, device=device) for _ in range(2)))


def one_step(monitor, model, step, **values):
    with monitor.phase("data"):
        x = torch.randn(T, H)
    with monitor.phase("forward"):
        loss = model(x).square().mean()
    with monitor.phase("backward"):
        loss.backward()
    with monitor.phase("optimizer"):
        moe_layer.update_balance(model)
    values = {"loss": torch.tensor(1 / step), "grad_norm": torch.tensor(2.0), "lr": 1e-3, "tokens": T, **values}
    monitor.end_step(step, **values)


def train(run_dir, steps, start_step=0, **settings):
    """Trains on a mix, and evaluates and samples after every second step."""
    model = tiny_model()
    with Monitor(run_dir, model, device=CPU, steps=steps, start_step=start_step, **settings) as monitor:
        for step in range(start_step + 1, steps + 1):
            one_step(monitor, model, step, source_epochs={"code": step / 2, "web": step / 8})
            if step % 2 == 0:
                with monitor.paused():
                    monitor.samples(step, [Sample("*Say* <b>", f"step\n\x1b[2J{step}")])
                    monitor.evaluation(step, 10.0 + step, {"code": 1.0 + step, "web": 2.0})
    return run_dir


def lines(run_dir, name="metrics.jsonl"):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in (run_dir / name).read_text().splitlines()]
