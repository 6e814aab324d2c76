"""Batches of changing lengths are compiled once and replayed layer by layer, with the results of eager layers."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from moe_layer import Step, add_lora, hf, parallelize, routing_stats, update_balance
from moe_layer.hf.fast.optimizing import fast_decoder_of
from moe_layer.step.capture import GraphPool
from tests.hf import tiny
from tests.hf.fast.test_optimize import loss_and_gradients, padded
from tests.ranks import run_ranks
from tests.step import stand_ins

slow_on_a_cpu = pytest.mark.slow if not torch.cuda.is_available() else lambda test: test
LENGTHS = [(100, 20), (90, 120), (60, 5), (128, 128, 40), (110, 100)]


def set_up(device, set_attribute=setattr):
    if device == "cpu":
        stand_ins.without_inductor(set_attribute)
        return SimpleNamespace(device="cpu", events=stand_ins.graphs_on_host(set_attribute), tolerance=1e-5)
    events, capture = [], GraphPool.capture

    def noting(pool, run):
        events.append("capture")
        replay, results = capture(pool, run)
        return lambda: (events.append("replay"), replay()), results

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    set_attribute(GraphPool, "capture", noting)
    return SimpleNamespace(device="cuda", events=events, tolerance=2e-4)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def machine(request, monkeypatch):
    return set_up(request.param, monkeypatch.setattr)


def models(device, recompute, *, lora=False, **overrides):
    eager = hf.swap(tiny.build("qwen3_moe", num_hidden_layers=3), **overrides).to(device).train()
    if lora:
        add_lora(eager, 4, modules=["self_attn"])
        for parameter in filter(lambda each: each.requires_grad, eager.parameters()):
            torch.nn.init.normal_(parameter, std=0.05)
    return hf.optimize(copy.deepcopy(eager), recompute, compile=True), eager


def batch_on(device, lengths):
    return {name: value.to(device) for name, value in padded(lengths=lengths).items()}


def test_changing_lengths_cost_one_compilation_and_give_the_eager_results(machine, caplog):
    fast, eager = models(machine.device, "experts", aux_loss_weight=0.1)
    for step, lengths in enumerate(LENGTHS):
        inputs, machine.events[:] = batch_on(machine.device, lengths), []
        for model in (fast, eager):
            (model(**inputs, output_router_logits=True).loss * (step + 1)).backward()
            update_balance(model)
        tiny.assert_match(tiny.gradients(fast), tiny.gradients(eager), machine.tolerance)
        for got, want in zip(routing_stats(fast).values(), routing_stats(eager).values(), strict=True):
            assert got.load.equal(want.load)
        assert machine.events.count("replay") == (6 if step else 0)
        assert ("capture" in machine.events) == (step == 1), "the second length captures its neighbours too"
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    assert "moe_layer" not in caplog.text


def test_fp32_adapters_on_a_bf16_model_compute_as_under_autocast(machine):
    eager = hf.swap(tiny.build("qwen3_moe", num_hidden_layers=2)).to(machine.device, torch.bfloat16).train()
    add_lora(eager, 4, modules=["self_attn"])
    for parameter in filter(lambda each: each.requires_grad, eager.parameters()):
        assert parameter.dtype == torch.float32
        torch.nn.init.normal_(parameter, std=0.05)
    fast, inputs = hf.optimize(copy.deepcopy(eager), "experts", compile=True), batch_on(machine.device, (100, 20))
    fast(**inputs).loss.backward()
    with torch.autocast(machine.device):
        eager(**inputs).loss.backward()
    got, want = (torch.cat([*map(torch.flatten, tiny.gradients(model).values())]) for model in (fast, eager))
    assert (got - want).norm() < 0.1 * want.norm()
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    from_bf16_gemms = [grad for name, grad in tiny.gradients(fast).items() if "self_attn" in name]
    assert {grad.equal(grad.bfloat16().to(grad.dtype)) for grad in from_bf16_gemms} == {True}


@slow_on_a_cpu
def test_any_order_of_forwards_and_backwards_and_any_change_in_python(machine):
    fast, eager = models(machine.device, "none", lora=True)
    first, second = batch_on(machine.device, (100, 20)), batch_on(machine.device, (80, 30))

    def two_forwards(model):
        return model(**first).loss * model(**second).loss

    def a_reference_between(model):
        loss = model(**first).loss
        with torch.no_grad():
            reference = model(**second).loss
        return loss * reference

    def two_backwards(model):
        loss = model(**first).loss
        return (
            loss * torch.autograd.grad(loss, model.model.layers[0].mlp.experts.lora.up_a, retain_graph=True)[0].norm()
        )

    def other_weights(model):
        model.model.layers[1].mlp.gate.weight.data = model.model.layers[1].mlp.gate.weight.flip(0)
        return model(**first).loss

    def another_scale(model):
        model.model.layers[2].self_attn.scaling = 0.7
        return model(**first).loss

    def a_new_hook(model):
        model.model.layers[1].self_attn.o_proj.register_forward_hook(lambda _, args, output: output * 0.5)
        return model(**first).loss

    scripts = [*[a_reference_between] * 2, two_forwards, two_backwards, other_weights, another_scale, a_new_hook]
    for script in [*scripts, *[a_reference_between] * 2]:
        machine.events.clear()
        tiny.assert_match(*(loss_and_gradients(model, script(model)) for model in (fast, eager)), machine.tolerance)
    assert "replay" in machine.events
    assert fast_decoder_of(fast).layers.compiles_whole


def sharded_steps(device, ep, lora):
    """Each rank has other lengths, and the gradients are set to None in between, as under Trainer."""
    machine = set_up(device)
    _, eager = models("cpu", "all", lora=lora, aux_loss_weight=0.1)
    fast = parallelize(copy.deepcopy(eager), ep_size=ep, dispatch="fixed", device=device)
    step = Step(hf.optimize(fast, "experts", compile=True), lambda model, batch: model(**batch).loss)
    parallelize(eager, ep_size=ep, device=device)
    for lengths in LENGTHS[:4]:
        batches = [batch_on(device, lengths[: 1 + dist.get_rank()]), batch_on(device, lengths[::-1][1:])]
        machine.events.clear()
        step(batches)
        for batch in batches:
            eager(**batch).loss.backward()
        tiny.assert_match(*(tiny.whole(tiny.gradients(model)) for model in (fast, eager)), machine.tolerance)
        fast.zero_grad()
        eager.zero_grad()
    step.release()
    assert machine.events.count("replay") == 12


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(("ranks", "ep", "lora"), [(2, 2, False), (2, 2, True), (4, 2, True)])
def test_a_sharded_model_is_replayed_too(device, ranks, ep, lora):
    run_ranks(sharded_steps, ranks, device, ep, lora, device=device)
