"""Ranks that split their sequences get the outputs, the losses and the gradients of one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import transformers.models.gpt_oss.modeling_gpt_oss
import transformers.models.qwen3_5_moe.modeling_qwen3_5_moe  # noqa: F401

import moe_layer
from moe_layer import hf
from moe_layer.hf.fast.context import obstacle_to_splitting
from moe_layer.hf.fast.optimizing import fast_decoder_of
from tests.cycles import shapes_left_in_cycles
from tests.hf import tiny
from tests.hf.architectures import installed
from tests.hf.fast.test_every_architecture import RECURRENT, architectures, stock_model
from tests.hf.fast.test_layer_graphs import set_up
from tests.hf.fast.test_optimize import one_by_one, packed, padded
from tests.ranks import run_ranks

FAMILIES = ("qwen3_moe", "gpt_oss", "qwen3_5_moe_text")
OPTIONS = {"qwen3_5_moe_text": {"linear_num_value_heads": 4}}
BALANCING = {"aux_loss_weight": 0.3, "z_loss_weight": 0.05}


def build(family, **changes):
    return with_slow_decay(tiny.build(family, **OPTIONS.get(family, {}), **changes).train())


def with_slow_decay(model):
    """So that a recurrence's state lasts from one rank's run into the next."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.data.uniform_(-4, -2)
    return model


def long_batch(kind, seed, length=330):
    """Every rank's run holds real tokens, and documents cross the borders between runs."""
    torch.manual_seed(seed)
    if kind != "packed":
        return padded(kind, (length // 2, length // 3, 27))
    ids, positions = (
        torch.randint(2, tiny.VOCAB, (1, length)),
        torch.cat([torch.arange(n) for n in (127, length - 127)]),
    )
    return {"input_ids": ids, "position_ids": positions[None], "labels": ids.masked_fill(positions == 0, -100)}


def gradients(model):
    return tiny.whole({name: p.grad for name, p in model.named_parameters() if p.grad is not None})


def assert_like_one_process(whole, cp, ep, batch_of, *, recompute=None, steps=1, tolerance=2e-5):
    """`whole` is swapped. It runs the batches of all data ranks, and each split model one of them."""
    split = moe_layer.parallelize(copy.deepcopy(whole), ep_size=ep, cp_size=cp)
    hf.optimize(split, recompute=recompute)
    readers, whole = dist.get_world_size() // cp, hf.optimize(copy.deepcopy(whole))
    alone = dist.new_subgroups(1)[0]
    for step in range(steps):
        losses = [whole(**batch_of(step * readers + reader)).loss for reader in range(readers)]
        (sum(losses) / readers).backward()
        loss = split(**batch_of(step * readers + dist.get_rank() // cp)).loss
        loss.backward()
        torch.testing.assert_close(loss, losses[dist.get_rank() // cp], rtol=1e-5, atol=0)
        tiny.assert_match(gradients(split), gradients(whole), tolerance)
        moe_layer.update_balance(split)
        moe_layer.update_balance(whole, group=alone)
        for got, want in zip(*(moe_layer.routing_stats(model).values() for model in (split, whole)), strict=True):
            torch.testing.assert_close(vars(got), vars(want))
    return split


def against_the_stock_model(family, cp, ep):
    stock, inputs = build(family), packed(rows=1)
    split = hf.optimize(moe_layer.parallelize(hf.swap(copy.deepcopy(stock)), ep_size=ep, cp_size=cp))
    # With a mask of its own a batch keeps its shape, so that these 32 tokens lie on all ranks.
    got, want = split(**inputs, moe_mask=torch.ones_like(inputs["labels"])).loss, one_by_one(stock, inputs)
    (got + want).backward()
    tiny.assert_match({"loss": got.detach(), **gradients(split)}, {"loss": want.detach(), **gradients(stock)}, 2e-5)


def each_family(function, *args):
    for family in FAMILIES:
        function(family, *args)


def test_packed_documents_give_what_the_stock_model_gives_for_each_alone():
    run_ranks(each_family, 4, against_the_stock_model, 4, 2)


def each_kind_of_batch(family, cp, ep):
    for kind in ("packed", "left", "right"):
        assert_like_one_process(hf.swap(build(family), **BALANCING), cp, ep, functools.partial(long_batch, kind))


@pytest.mark.slow
@pytest.mark.parametrize(("cp", "ep"), [(2, 1), (2, 4), (4, 2)])
def test_packed_and_padded_batches(cp, ep):
    run_ranks(each_family, 4, each_kind_of_batch, cp, ep)


def each_scope():
    for scope in ("micro_batch", "sequence", "global_batch"):
        model = hf.swap(build("qwen3_moe", num_hidden_layers=1), aux_loss_scope=scope, **BALANCING)
        batch_of = functools.partial(long_batch, "right", length=183)  # two ranks cannot halve its 91 columns
        assert_like_one_process(model, 2, 2, batch_of, recompute="all", steps=2)


def test_every_balancing_loss_and_its_statistics():
    run_ranks(each_scope, 2)


def outputs_and_adapters():
    whole, inputs = hf.swap(build("qwen3_moe")), long_batch("left", 0)
    moe_layer.add_lora(whole, rank=4, modules=["self_attn"])
    for parameter in whole.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.1)
    split = assert_like_one_process(whole, 2, 1, functools.partial(long_batch, "packed")).eval()
    whole = hf.optimize(whole).eval()
    with torch.no_grad():
        got, want = (model(**inputs, output_hidden_states=True, output_router_logits=True) for model in (split, whole))
        for name in ("loss", "aux_loss", "hidden_states", "router_logits"):
            torch.testing.assert_close(got[name], want[name], rtol=1e-4, atol=1e-5)
        torch.testing.assert_close(got.logits + 0, want.logits + 0, rtol=1e-4, atol=1e-5)
    assert torch.equal(tiny.greedy(split), tiny.greedy(whole))


def test_adapters_evaluation_and_generation():
    run_ranks(outputs_and_adapters, 2)


def passes_free_their_tensors(family):
    model, inputs = hf.optimize(moe_layer.parallelize(hf.swap(build(family)), cp_size=2)), long_batch("left", 0, 90)
    assert shapes_left_in_cycles(lambda: model(**inputs).loss.backward()) == []


def test_a_pass_leaves_no_tensor_to_the_collector():
    run_ranks(each_family, 2, passes_free_their_tensors)


def refusals():
    def sharded(cp=2, **options):
        return moe_layer.parallelize(hf.swap(build("qwen3_moe", num_hidden_layers=1), **options), cp_size=cp)

    with pytest.raises(ValueError, match=r"cp_size must be a divisor of the number of ranks \(2\)"):
        sharded(3)
    with pytest.raises(ValueError, match="capacity_factor"):
        hf.optimize(sharded(capacity_factor=1.0))(**packed())
    with pytest.raises(ValueError, match=r"call moe_layer\.hf\.optimize"):
        sharded()(**packed())
    with pytest.raises(ValueError, match=r"ranks 0 and 1 .* were given different batches"):
        hf.optimize(sharded())(**long_batch("packed", dist.get_rank()))
    with pytest.raises(ValueError, match="runs without the fast path"):
        hf.optimize(sharded())(**long_batch("packed", 0), output_attentions=True)


def test_what_would_not_be_split_rightly_is_refused():
    run_ranks(refusals, 2)
    assert obstacle_to_splitting(tiny.build("qwen3_moe"), 8) == "8 does not divide a layer's 4 heads"
    assert obstacle_to_splitting(hf.swap(tiny.build("qwen3_5_moe_text")), 4) == "4 does not divide a layer's 2 heads"
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    assert "dynamic" in obstacle_to_splitting(tiny.build("qwen3_moe", rope_parameters=rope), 2)


def replayed(device, family, recompute, ep):
    """Lengths vary, so that each layer has graphs of its own."""
    machine = set_up(device)
    whole = hf.swap(build(family), **BALANCING).to(device)
    split = moe_layer.parallelize(copy.deepcopy(whole), ep_size=ep, cp_size=2, dispatch="fixed", device=device)
    step = moe_layer.Step(hf.optimize(split, recompute, compile=True), lambda model, batch: model(**batch).loss)
    hf.optimize(whole, compile=False)
    stats, compilations = torch._dynamo.utils.counters["stats"], 0
    for lengths in [(200, 330), (600, 250), (330, 500)]:
        batches = [{name: x.to(device) for name, x in long_batch("packed", n, n).items()} for n in lengths]
        machine.events.clear()
        earlier = stats["unique_graphs"]  # on a GPU, the whole model compiles FlexAttention too
        losses = step(batches)
        compilations += stats["unique_graphs"] - earlier
        for batch, loss in zip(batches, losses, strict=True):
            (want := whole(**batch).loss).backward()
            torch.testing.assert_close(loss, want, rtol=machine.tolerance, atol=0)
        tiny.assert_match(gradients(split), gradients(whole), max(machine.tolerance, 2e-5))
        split.zero_grad()
        whole.zero_grad()
    step.release()
    assert fast_decoder_of(split).layers.compiles_whole
    assert machine.events.count("replay") == 8
    return compilations


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("family", "recompute", "ep", "kinds"), [("qwen3_moe", "all", 2, 1), ("qwen3_5_moe_text", "none", 1, 2)]
)
def test_each_kind_of_layer_is_compiled_once_and_replayed(device, family, recompute, ep, kinds):
    assert run_ranks(replayed, 2, device, family, recompute, ep, device=device) == [kinds, kinds]


def split_unless_refused(architecture):
    def batch_of(seed):
        torch.manual_seed(seed)
        return packed(rows=1) | {"moe_mask": torch.ones(1, 32), "use_cache": False}

    model = hf.swap(with_slow_decay(stock_model(architecture)))
    if (obstacle := obstacle_to_splitting(fast_decoder_of(hf.optimize(copy.deepcopy(model))).layers.model, 2)) is None:
        assert_like_one_process(model, 2, 1, batch_of, tolerance=1e-4)
    return obstacle


@pytest.mark.parametrize("architecture", architectures(installed()))
def test_every_architecture_is_split_rightly_or_refused(architecture):
    obstacle, _ = run_ranks(split_unless_refused, 2, architecture, group_timeout=20)
    assert obstacle is None or architecture not in (*RECURRENT, "llama4", "deepseek_v3", "gemma4")
