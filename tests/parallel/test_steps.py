"""What ranks must agree on at the end of a step: the norm, whether to skip, and the balancing."""

import dataclasses
import math

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import moe_layer
from moe_layer import MoEConfig, MoELayer
from moe_layer.parallel import local_part
from tests import oracle
from tests.parallel.harness import (
    CONFIG,
    ENGINES,
    MODES,
    ZERO,
    Case,
    H,
    Stack,
    assemble,
    force_moves,
    local_parts,
    start,
)
from tests.ranks import run_ranks

SMALL = MoEConfig(H, 8, 4, 2)


def step_with_known_gradients(engine, ep_size, mode, config=SMALL, device="cpu"):
    """Two experts' gradients have norms 3 and 4, and a dense one 12. Then one rank's expert gets an infinity."""
    rank, model = dist.get_rank(), Stack(config, depth=1)
    case, x = Case(max_norm=6.5).in_mode(mode), torch.randn(3, config.hidden_size, device=device)
    runner = start(engine, model, ep_size, case, device)
    runner.optimizer.param_groups[0]["lr"] = runner.optimizer.param_groups[-1]["lr"] = 1.0
    results = []
    for poisoned in (False, True):
        wanted = {name: torch.zeros(part[0], device=device) for name, part in local_parts(model).items()}
        down, wanted["stem.weight"][-1, 0] = wanted["layers.0.experts.down_proj"], 12
        down[0, 0, 0], down[-1, -1, -1] = 3, 4
        before = local_parts(model)
        if case.rebalanced:
            force_moves(model, runner.optimizer)
            down.copy_(down[model.layers[0].experts.slot_of_expert.argsort()])
        if poisoned and rank == dist.get_world_size() - 1:
            down[-1, -1, -1] = math.inf
        if engine == "fsdp":
            runner.accumulate(runner(x).sum())
            for name, parameter in model.named_parameters():
                local, region = local_part(parameter.grad)
                local.copy_(wanted[name][region])
        else:
            loss = 0 * runner(x).sum()
            for name, parameter in model.named_parameters():
                share = ep_size if ".experts." in name else 1  # an expert's gradient sums the losses of EP ranks
                loss = loss + share * (parameter * wanted[name][before[name][2]]).sum()
            runner.accumulate(loss)
        results.append((runner.step(), before, local_parts(model)))
    return results, None if engine == "fsdp" else runner.engine.skipped_steps


def known_gradients_in_every_mode(engine, ep_size):
    return [step_with_known_gradients(engine, ep_size, mode) for mode in MODES]


@pytest.mark.parametrize(("ranks", "ep"), [(2, 2), (4, 2)])
@pytest.mark.parametrize("engine", ENGINES)
def test_all_ranks_report_one_norm_and_skip_together(engine, ranks, ep):
    for by_rank in zip(*run_ranks(known_gradients_in_every_mode, ranks, engine, ep), strict=True):
        assert_one_norm_and_one_skip(by_rank)


def assert_one_norm_and_one_skip(by_rank):
    results, skipped = zip(*by_rank, strict=True)
    (norms, before, after), (bad_norms, kept, still) = (zip(*step, strict=True) for step in zip(*results, strict=True))

    assert norms == pytest.approx([13] * len(by_rank))
    change = {name: tensor - assemble(after)[name] for name, tensor in assemble(before).items()}
    assert float(change["stem.weight"].norm()) == pytest.approx(6)
    by_expert = change["layers.0.experts.down_proj"].norm(dim=(1, 2)).tolist()
    assert by_expert == pytest.approx([1.5, *[0] * (len(by_expert) - 2), 2])

    assert not any(map(math.isfinite, bad_norms))
    torch.testing.assert_close(assemble(still), assemble(kept), rtol=0, atol=0)
    assert set(skipped) in ({None}, {1})  # DeepSpeed counts them


def scaled_step(ep_size):
    model = moe_layer.parallelize(Case().model(), ep_size=ep_size, compute_dtype=torch.float16)
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1.0), torch.amp.GradScaler("cpu", init_scale=4.0)
    before = local_parts(model)
    scaler.scale(model(torch.randn(3, H)).float().square().mean()).backward()
    if dist.get_rank() == 1:
        local_part(model.layers[0].experts.down_proj.grad)[0][0, 0, 0] = math.inf
    scaler.step(optimizer)
    scaler.update()
    return before, local_parts(model), scaler.get_scale()


@pytest.mark.parametrize("ranks", [2, 4])
def test_a_grad_scaler_backs_off_on_every_rank(ranks):
    before, after, scales = zip(*run_ranks(scaled_step, ranks, 2), strict=True)
    torch.testing.assert_close(assemble(after), assemble(before), rtol=0, atol=0)
    assert set(scales) == {2.0}


def test_clipping_a_plain_model_equals_torch():
    ours, theirs = ([torch.nn.Parameter(torch.ones(n)) for n in (3, 5, 2)] for _ in range(2))
    for parameters in (ours, theirs):
        parameters[0].grad, parameters[1].grad = torch.arange(3.0), torch.arange(5.0)
    torch.testing.assert_close(moe_layer.clip_grad_norm_(iter(ours), 2), torch.nn.utils.clip_grad_norm_(theirs, 2))
    torch.testing.assert_close([p.grad for p in ours], [p.grad for p in theirs])


@pytest.mark.parametrize("max_norm", [0, -1.0, math.nan, None, True])
def test_clipping_refuses_a_bad_limit(max_norm):
    with pytest.raises(ValueError, match="max_norm must be a positive number"):
        moe_layer.clip_grad_norm_([torch.ones(1)], max_norm)


def test_clipping_refuses_a_used_up_generator():
    with pytest.raises(ValueError, match="used up"):
        moe_layer.clip_grad_norm_(iter(()), 1.0)


AUX = dataclasses.replace(CONFIG, aux_loss_weight=0.01, z_loss_weight=0.001, bias_update_rate=0.001)


def sequence():
    return torch.randn(12, H, generator=torch.Generator().manual_seed(1))


def auxiliary_update(engine, ep_size, loss_scale):
    """Four copies of one sequence, shared out over ranks and micro-batches. The task loss is zero."""
    model = MoELayer(AUX)
    case = Case(micro_batches=4 // dist.get_world_size())
    runner = start(engine, model, ep_size, case)
    for group in runner.optimizer.param_groups:
        group["lr"] = 1e6 / loss_scale
    before = local_parts(model)
    for _ in range(case.micro_batches):
        if engine == "fsdp":
            y = checkpoint(runner, sequence().requires_grad_(), use_reentrant=False)
        else:
            y = runner(sequence())
        runner.accumulate(loss_scale * moe_layer.with_aux_loss(0 * y.sum(), model))
    runner.step()
    moe_layer.update_balance(model)
    return before, local_parts(model), moe_layer.routing_stats(model)[""].load


@pytest.mark.parametrize(("ranks", "ep", "loss_scale"), [(2, 2, 1024), (4, 2, 1)])
@pytest.mark.parametrize("engine", ["fsdp", ZERO[2]])
def test_the_auxiliary_gradient_and_the_bias_do_not_depend_on_the_layout(engine, ranks, ep, loss_scale):
    befores, afters, loads = zip(*run_ranks(auxiliary_update, ranks, engine, ep, loss_scale), strict=True)
    before, after = assemble(befores), assemble(afters)

    weight = before["router.weight"].clone().requires_grad_()
    logits = sequence().double().repeat(4, 1) @ weight.T
    load = oracle.route(logits, AUX)[0].flatten().bincount(minlength=AUX.num_experts)
    load_loss = AUX.num_experts * (load / load.sum().double() * logits.softmax(1).mean(0)).sum()
    (0.01 * load_loss + 0.001 * logits.logsumexp(1).square().mean()).backward()

    assert oracle.relative_error(before["router.weight"] - after["router.weight"], 1e6 * weight.grad) < 1e-5
    assert all(torch.equal(summed, load) for summed in loads)
    assert oracle.relative_error(after["router.selection_bias"], 0.001 * (load.double().mean() - load).sign()) < 1e-6
