"""Experts move with all that is theirs, in place, and nobody who saves or loads them can tell."""

import copy
import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import moe_layer
from moe_layer import MoELayer, Routing
from moe_layer.parallel import global_state_dict, local_part, rebalance
from moe_layer.parallel.rebalancing import row_exchange
from moe_layer.parallel.rebalancing.migration import move_experts
from tests.lora.adapted import as_if_trained
from tests.parallel.harness import CONFIG, ZERO, Case, H, assemble, deepspeed_config, force_moves, local_parts, start
from tests.ranks import run_ranks

E = CONFIG.num_experts
SLOTS = [5, 2, 7, 0, 3, 6, 1, 4]

PLAIN = Case()


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.01, eps=1e-3)


def take_step(model, optimizer, step, case=PLAIN):
    x, target = case.batch(step, 0, dist.get_rank())
    (model(x) - target).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    moe_layer.update_balance(model)


def follow_real_loads():
    """Four tokens in five choose the first three experts."""
    layer = moe_layer.parallelize(MoELayer(CONFIG), ep_size=4)
    optimizer = adam(layer.parameters())
    ids = torch.tensor([[0, 1, 2]] * 80 + [[3, 4, 5]] * 10 + [[5, 6, 7]] * 10)
    x, routing = torch.randn(100, H), Routing(ids, torch.ones(100, 3))

    def output_and_pairs_sent():
        return layer(x, routing=routing).detach(), moe_layer.parallel.dispatch_stats(layer).pairs_sent

    untouched = rebalance(layer, optimizer)
    y, sent = output_and_pairs_sent()
    moe_layer.update_balance(layer)
    moves = rebalance(layer, optimizer)
    y_after, sent_after = output_and_pairs_sent()
    moe_layer.update_balance(layer)
    torch.testing.assert_close(y_after, y)
    load = moe_layer.routing_stats(layer)[""].load.tolist()
    return untouched, moves, rebalance(layer, optimizer), (300 - sent, 300 - sent_after), load


def test_the_loads_seen_even_out_the_pairs_that_ranks_get_and_statistics_keep_their_numbers():
    untouched, moves, again, own_pairs, loads = zip(*run_ranks(follow_real_loads, 4), strict=True)
    assert untouched == again == ({},) * 4
    before, after = zip(*own_pairs, strict=True)  # each rank sends what the others do
    assert (before, sorted(after)) == ((160, 90, 30, 20), [30, 90, 90, 90])
    assert moves == (moves[0],) * 4
    assert moves[0][""][1:] == pytest.approx((160 / 75, 90 / 75))
    assert loads[0] == [320, 320, 320, 40, 40, 80, 40, 40]


def numbered_rows_after_a_move(ep_size, config):
    """Every element of expert e, in each tensor that has one for it, is 10·e plus the tensor's number mod 10."""
    model = moe_layer.parallelize(moe_layer.add_lora(MoELayer(config), 2).requires_grad_(), ep_size=ep_size)
    optimizer, experts, E = adam(model.parameters()), model.experts, config.num_experts
    model(torch.randn(3, config.hidden_size)).sum().backward()
    optimizer.step()
    states = [optimizer.state[p] for p in experts.parameters()]
    tensors = [t for p, s in zip(experts.parameters(), states, strict=True) for t in (p, p.grad, s["exp_avg_sq"])]
    parts = [local_part(tensor) for tensor in tensors]
    for number, (local, region) in enumerate(parts):
        local.movedim(0, -1).copy_(10 * torch.arange(E)[region[0]] + number % 10)
    slots = torch.randperm(E, generator=torch.Generator().manual_seed(E))
    with mock.patch.object(row_exchange, "_PIECE_BYTES", 1000):
        move_experts(experts, slots.tolist(), [optimizer])
    for number, (tensor, (local, region)) in enumerate(zip(tensors, parts, strict=True)):
        assert local_part(tensor)[0].data_ptr() == local.data_ptr()
        assert (local.movedim(0, -1) == 10 * slots.argsort()[region[0]] + number % 10).all()
    return len(tensors)


def numbered_rows_in_each_layout():
    by_width = dataclasses.replace(CONFIG, num_experts=6)  # three experts cannot be halved, so their rows are
    unevenly = dataclasses.replace(by_width, hidden_size=7, intermediate_size=5, activation="relu2")
    return [numbered_rows_after_a_move(*layout) for layout in ((4, CONFIG), (2, CONFIG), (2, by_width), (2, unevenly))]


def test_weights_biases_adapters_gradients_and_moments_move_in_place_however_they_are_sharded():
    assert run_ranks(numbered_rows_in_each_layout, 4) == [[3 * 8] * 4] * 4


def adam_training(engine, moved, *, lora=False, case=PLAIN, device="cpu"):
    model = as_if_trained(moe_layer.add_lora(case.model(), 4)) if lora else case.model()
    if engine == "fsdp":
        optimizer = adam(moe_layer.parallelize(model, ep_size=2, device=device, **case.options).parameters())
        forward, backward, update = model, torch.Tensor.backward, lambda: (optimizer.step(), optimizer.zero_grad())
    else:
        config = deepspeed_config(int(engine[-1]))
        forward, optimizer, *_ = moe_layer.deepspeed.initialize(
            model, ep_size=2, config=config, optimizer=adam, **case.options
        )
        backward, update = forward.backward, forward.step
    for step in range(3):
        if moved:
            force_moves(model, optimizer)
        x, target = (t.to(device) for t in case.batch(step, 0, dist.get_rank()))
        backward((forward(x) - target).square().mean())
        update()
    return local_parts(model)


def with_and_without_moves(engine):
    return [adam_training(engine, moved, lora=lora) for lora in (False, True) for moved in (False, True, True)]


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("engine", ["fsdp", *ZERO])
def test_adam_and_lora_train_as_if_nothing_moved_and_repeat_bit_for_bit(engine, ranks):
    results = [assemble(parts) for parts in zip(*run_ranks(with_and_without_moves, ranks, engine), strict=True)]
    for still, moved, again in (results[:3], results[3:]):
        torch.testing.assert_close(moved, still, rtol=0, atol=1e-6)
        torch.testing.assert_close(again, moved, rtol=0, atol=0)


def master_weights_there_and_back():
    """In bf16 the weights alone would not show the loss of the masters' low bits."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    model, config = Case().model(), deepspeed_config(2) | {"bf16": {"enabled": True}}
    engine, *_ = moe_layer.deepspeed.initialize(model, ep_size=2, config=config, optimizer=adam)
    engine.backward(engine(torch.randn(20, H).bfloat16()).square().mean())
    engine.step()
    engine.link_optimizer_state()
    experts = model.layers[0].experts

    def whole():
        weight = experts.down_proj
        tensors = weight, safe_get_full_fp32_param(weight), safe_get_full_optimizer_state(weight, "exp_avg")
        return torch.stack([experts.placement.as_global(tensor.float()).full_tensor() for tensor in tensors])

    before = whole()
    move_experts(experts, SLOTS)
    return before, whole()


@pytest.mark.parametrize("engine", ZERO[2:])
def test_zeros_partitioned_master_weights_and_moments_move_too(engine):
    for before, after in run_ranks(master_weights_there_and_back, 4):
        assert not torch.equal(before[0], before[1])
        assert torch.equal(after[:, SLOTS], before)


def save_with_moves_and_load_with_others(engine, folder):
    def started(seed):
        model = Case().model()
        for parameter in model.parameters():
            parameter.data += seed
        if engine == "fsdp":
            return model, adam(moe_layer.parallelize(model, ep_size=2).parameters())
        return model, moe_layer.deepspeed.initialize(model, ep_size=2, config=deepspeed_config(2), optimizer=adam)[0]

    def step(model, trainer, number):
        if engine == "fsdp":
            return take_step(model, trainer, number)
        x, target = Case().batch(number, 0, dist.get_rank())
        trainer.backward((trainer(x) - target).square().mean())
        return trainer.step()

    still, saved, loaded = started(0), started(0), started(1)
    for run in (still, saved, loaded):
        step(*run, 0)
    force_moves(*saved)
    move_experts(loaded[0].layers[0].experts, SLOTS, [loaded[1]] * (engine == "fsdp"))
    if engine == "fsdp":
        dcp.save(dict(enumerate(get_state_dict(*saved))), checkpoint_id=folder)
        dcp.load(state := dict(enumerate(get_state_dict(*loaded))), checkpoint_id=folder)
        force_moves(*loaded)
        state = copy.deepcopy(dict(enumerate(get_state_dict(*loaded))))
        force_moves(*loaded)
        set_state_dict(*loaded, model_state_dict=state[0], optim_state_dict=state[1])
    else:
        saved[1].save_checkpoint(folder)
        loaded[1].load_checkpoint(folder)
    for run in (still, saved, loaded):
        step(*run, 1)
    return [local_parts(model) for model, _ in (still, saved, loaded)]


@pytest.mark.parametrize("engine", ["fsdp", ZERO[2]])
def test_the_engines_own_checkpoints_know_nothing_of_moves(engine, tmp_path):
    by_rank = run_ranks(save_with_moves_and_load_with_others, 2, engine, tmp_path)
    still, *others = map(assemble, zip(*by_rank, strict=True))
    torch.testing.assert_close(others, [still] * 2, rtol=0, atol=0)


def optimizer_made_after_a_move():
    results = []
    for moved in (False, True):
        model = moe_layer.parallelize(Case().model(), ep_size=2)
        if moved:
            force_moves(model, adam(model.parameters()))
        optimizer = adam(model.parameters())
        take_step(model, optimizer, 0)
        state = optimizer.state_dict()["state"]
        results.append([each["exp_avg"].full_tensor() for each in state.values()])
    return results


def test_an_optimizer_made_after_a_move_saves_in_order_too():
    for still, moved in run_ranks(optimizer_made_after_a_move, 2):
        torch.testing.assert_close(moved, still, rtol=0, atol=1e-6)


def compiled_once_across_moves():
    graphs = []
    layer = moe_layer.parallelize(MoELayer(CONFIG), ep_size=2, dispatch="fixed")
    optimizer, x = adam(layer.parameters()), torch.randn(9, H)
    routing = Routing(torch.randint(E, (9, 3)), torch.rand(9, 3))
    rebalance(layer, optimizer)
    table, want = layer.experts.slot_of_expert, layer.experts(x, routing)
    compiled = torch.compile(
        layer.experts.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for _ in range(2):
        torch.testing.assert_close(compiled(x, routing), want)
        force_moves(layer, optimizer)
    global_state_dict(layer)
    return len(graphs), layer.experts.slot_of_expert is table, table.tolist()


def test_the_table_stays_one_tensor_that_compiled_code_follows():
    assert run_ranks(compiled_once_across_moves, 2) == [(1, True, list(range(E)))] * 2


def message_of(function, *args):
    with pytest.raises((ValueError, RuntimeError)) as caught:
        function(*args)
    return str(caught.value)


def refusals_under_fsdp():
    model = moe_layer.parallelize(Case().model(), ep_size=2)
    optimizer, before, x = adam(model.parameters()), local_parts(model), torch.randn(3, H)
    messages = [message_of(force_moves, model, wrong) for wrong in (None, adam(model.stem.parameters()), "adam")]
    optimizer.state[model.layers[1].experts.down_proj]["codes"] = torch.zeros(1000)
    messages.append(message_of(force_moves, model, optimizer))
    assert all(layer.experts.slot_of_expert.tolist() == list(range(E)) for layer in model.layers)
    optimizer.state.clear()

    model.set_requires_gradient_sync(False)
    model(x).sum().backward()
    messages.append(message_of(force_moves, model, optimizer))
    model.set_requires_gradient_sync(True)
    model(x).sum().backward()
    force_moves(model, optimizer)
    y = model(x)
    after = local_parts(model)
    return [*messages, message_of(y.sum().backward)], before, after


def test_what_would_be_left_behind_is_refused_before_anything_moves():
    messages, before, after = zip(*run_ranks(refusals_under_fsdp, 4), strict=True)
    clues = [
        "layers.0.experts.gate_up_proj trains, and its optimizer state would be left behind",
        "layers.0.experts.gate_up_proj trains",
        "optimizer must be a torch optimizer",
        "state 'codes' for the experts' down_proj",
        "FSDP2 holds gradients that it has not reduced",
        "moved between a forward and its backward",
    ]
    for found in messages:
        assert [clue for clue, message in zip(clues, found, strict=True) if clue not in message] == [], found
    torch.testing.assert_close(assemble(after), assemble(before), rtol=0, atol=0)


def refusals_under_deepspeed():
    runner = start("zero2", Case().model(), 2, Case(micro_batches=2))
    runner.accumulate(runner(torch.randn(3, H)).sum())
    in_16_bits = start("zero0", Case().model(), 2, Case(deepspeed={"bf16": {"enabled": True}}))
    return [message_of(rebalance, each.model, each.optimizer) for each in (runner, in_16_bits)]


@pytest.mark.parametrize("engine", ZERO[2:])
def test_deepspeed_refuses_by_name_what_it_cannot_move(engine):
    for within_a_step, stage_0 in run_ranks(refusals_under_deepspeed, 2):
        assert "while ZeRO holds gradients" in within_a_step
        assert "16 bits at ZeRO stage 0: use stage 1 or 2" in stage_0


def test_with_all_experts_on_one_rank_there_is_nothing_to_move():
    layer = MoELayer(CONFIG)
    layer(torch.randn(5, H))
    assert rebalance(layer, adam(layer.parameters())) == {}
    assert layer.experts.slot_of_expert is None
    with pytest.raises(ValueError, match="model must be a module that holds a MoELayer"):
        rebalance(nn.Linear(2, 2), None)
