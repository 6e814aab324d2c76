"""`parallelize(mesh=...)` beside another parallel dimension, along which ranks hold different models."""

import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import moe_layer
from moe_layer import MoEConfig
from tests.parallel.harness import H, Stack
from tests.ranks import run_ranks


def stage_model(stage):
    torch.manual_seed(stage)
    return Stack(MoEConfig(H, 8, 4, 2, bias_update_rate=0.1), depth=1 + stage)


def tokens(rank):
    return torch.randn(5 + rank, H, generator=torch.Generator().manual_seed(rank))


def finish_step(model, **clipping):
    norm = moe_layer.clip_grad_norm_(model.parameters(), 0.01, **clipping)
    moe_layer.update_balance(model)
    loads = {name: stats.load for name, stats in moe_layer.routing_stats(model).items()}
    return {"norm": norm, "loads": loads, "biases": dict(model.named_buffers())}


def steps_of_a_stage(axes):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=axes)
    stage, results = mesh.get_local_rank("pp"), []
    for ep_size in (1, 2):
        model = moe_layer.parallelize(stage_model(stage), ep_size=ep_size, mesh=mesh["dp"])
        model(tokens(dist.get_rank())).square().sum().backward()
        whole = moe_layer.clip_grad_norm_(model.parameters(), math.inf, stages=mesh.get_group("pp"))
        result = finish_step(model)
        results.append((whole, result | {"grads": {k: p.grad.full_tensor() for k, p in model.named_parameters()}}))
    return stage, mesh["dp"].mesh.tolist(), results


@pytest.mark.parametrize("axes", [("pp", "dp"), ("dp", "pp")], ids="-".join)
def test_each_stage_clips_and_balances_among_its_own_ranks(axes):
    norms, whole_norms = {}, []
    for stage, peers, results in run_ranks(steps_of_a_stage, 4, axes):
        model = stage_model(stage)
        (sum(model(tokens(rank)).square().sum() for rank in peers) / 2).backward()
        want = finish_step(model) | {"grads": {name: p.grad for name, p in model.named_parameters()}}
        norms[stage] = float(want["norm"])
        for whole, got in results:
            torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-8)
            whole_norms.append(float(whole))
    assert whole_norms == pytest.approx([math.hypot(*norms.values())] * 8, rel=1e-4)
