"""Quantised weights are made once a step, are never stale, and give every layout one process's results."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.distributed as dist

from moe_layer import MoEConfig, MoELayer, cli, parallelize, reuse_fp8_weights
from moe_layer.bench import workloads
from moe_layer.ops import stored_experts as ops
from moe_layer.ops.fp8 import round_rows
from moe_layer.parallel import dispatch_stats
from moe_layer.parallel.dispatch.packing import from_fp8_words, to_fp8_words
from tests import oracle
from tests.cases import needs_hopper
from tests.parallel.harness import Case, assemble, local_parts, needs_deepspeed, start
from tests.ranks import run_ranks

CONFIG = MoEConfig(128, 128, 4, 2, fp8=True, init_std=0.1)
CASE = Case(tokens=(37, 90), config=CONFIG, micro_batches=2, steps=2)


def count_quantisings(monkeypatch):
    calls, quantise = [], ops.fp8_copies
    monkeypatch.setattr(ops, "fp8_copies", lambda *arguments: calls.append(1) or quantise(*arguments))
    return calls


def test_weights_are_quantised_once_in_a_block_and_always_outside(monkeypatch):
    calls, layer, x = count_quantisings(monkeypatch), MoELayer(CONFIG), torch.randn(9, 128)
    want = layer(x)
    with reuse_fp8_weights(layer):
        with torch.inference_mode(), reuse_fp8_weights(layer):
            layer(x)
        for _ in range(3):
            got = layer(x)
            got.sum().backward()
    assert len(calls) == 2
    assert torch.equal(got, want)
    layer.experts.down_proj.data.zero_()
    assert not layer(x).any()


def step_without_a_trace(layer):
    class Untracked(torch.optim.SGD):
        def step(self):
            layer.experts.down_proj.data.mul_(3)

    Untracked(layer.parameters()).step()


CHANGES = {
    "optimizer": step_without_a_trace,
    "in place": lambda layer: torch.nn.init.normal_(layer.experts.gate_up_proj),
    "load": lambda layer: layer.load_state_dict(MoELayer(CONFIG).state_dict()),
    "load by assignment": lambda layer: layer.load_state_dict(MoELayer(CONFIG).state_dict(), assign=True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_inside_the_block_is_seen(change):
    layer, x = MoELayer(CONFIG), torch.randn(9, 128)
    with reuse_fp8_weights(layer):
        before = layer(x)
        CHANGES[change](layer)
        after = layer(x)
    assert torch.equal(after, layer(x))
    assert not torch.equal(after, before)


def train_in_one_block(engine, ep_size, case, device):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    runner = start(engine, case.model(), ep_size, case, device)
    before = local_parts(runner.model)
    with pytest.MonkeyPatch.context() as patch, reuse_fp8_weights(runner.model):
        calls = count_quantisings(patch)
        for step in range(case.steps):
            runner.optimizer.param_groups[0]["lr"] = runner.optimizer.param_groups[-1]["lr"] = 1.0
            for micro_batch in range(case.micro_batches):
                batches = zip(
                    *(case.batch(step, micro_batch, r) for r in ([rank] if ranks > 1 else [0, 1])), strict=True
                )
                x, target = (torch.cat(each).to(device) for each in batches)
                runner.accumulate((runner(x) - target).square().mean(1).sum() * ranks / sum(case.tokens))
            runner.step()
        results = before, local_parts(runner.model), len(calls)

        with torch.no_grad():
            first = runner(x)
            state = runner.model.state_dict()
            runner.model.load_state_dict({name: value * ("down_proj" not in name) for name, value in state.items()})
            silenced = runner(x)
    with torch.no_grad():
        assert torch.equal(silenced, runner(x)), "a load left the copies as they were"
        assert not torch.equal(silenced, first)
    return results


def update_of(ranks, *run):
    befores, afters, quantisings = zip(*run_ranks(train_in_one_block, ranks, *run, device=run[-1]), strict=True)
    assert set(quantisings) == {2 * CASE.steps}  # two layers
    before, after = assemble(befores), assemble(afters)
    return {name: after[name] - before[name] for name in before}


def assert_same_update(got, want, tolerance):
    assert max(oracle.relative_error(got[name], want[name]) for name in want) < tolerance


@pytest.mark.parametrize(
    ("engine", "ep_size"), [("fsdp", 1), ("fsdp", 2), pytest.param("zero2", 2, marks=needs_deepspeed)]
)
def test_two_ranks_match_one(engine, ep_size):
    """A sum in another order can move a value to the next FP8 number, so this is looser than fp32's 1e-5."""
    assert_same_update(update_of(2, engine, ep_size, CASE, "cpu"), update_of(1, "fsdp", 1, CASE, "cpu"), 5e-3)


@pytest.mark.gpu
@needs_hopper
def test_two_ranks_on_nccl_match_one():
    case = dataclasses.replace(CASE, options={"compute_dtype": torch.bfloat16}).but(top_k=4)
    assert_same_update(update_of(2, "fsdp", 2, case, "cuda"), update_of(1, "fsdp", 1, case, "cuda"), 0.05)


def traffic_in_forward(fp8):
    torch.manual_seed(0)
    layer = parallelize(MoELayer(dataclasses.replace(CONFIG, fp8=fp8)), ep_size=2, device="cpu")
    layer(CASE.batch(0, 0, dist.get_rank())[0])
    return dispatch_stats(layer)


def test_tokens_travel_as_fp8_with_their_scales():
    for wide, narrow in zip(*(run_ranks(traffic_in_forward, 2, fp8) for fp8 in (False, True)), strict=True):
        assert wide.bytes_sent - narrow.bytes_sent == wide.rows_sent * (4 * 128 - (128 + 4)) > 0


def test_the_benchmark_checks_what_it_times(capsys, monkeypatch):
    monkeypatch.setitem(workloads.PRESETS, "biased", workloads.BlockWorkload("biased", 64, 192, 64, 4, 2, "gpt-oss"))
    assert cli.main(["bench", "fp8", "--workloads=biased", "--rounds=1", "--steps=1"]) == 0
    error = float(capsys.readouterr().out.splitlines()[-1].split()[5])
    assert 0.03 < error < 0.08


def test_a_copy_made_inside_the_block_keeps_no_cache():
    layer, x = MoELayer(CONFIG), torch.randn(9, 128)
    with reuse_fp8_weights(layer):
        layer(x)
        copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
    for each in copies:
        each(x)
        each.experts.down_proj.data.zero_()
        assert not each(x).any()


def test_a_model_made_for_inference_runs_inside_the_block():
    with torch.inference_mode():
        layer, x = MoELayer(CONFIG), torch.randn(9, 128)
        with reuse_fp8_weights(layer):
            before = layer(x)
            layer.experts.down_proj.zero_()
            assert before.any()
            assert not layer(x).any()


def test_a_cast_inside_the_block_is_seen():
    layer, x = MoELayer(CONFIG), torch.randn(9, 128)
    with reuse_fp8_weights(layer):
        layer(x)
        after = layer.bfloat16()(x.bfloat16())
    assert torch.equal(after, layer(x.bfloat16()))


@pytest.mark.parametrize("x", [torch.randn(0, 128), torch.randn(320, 5).T], ids=["empty", "column-major"])
def test_any_batch_survives_the_wire(x):
    assert torch.equal(from_fp8_words(to_fp8_words(x, "torch"), x.dtype), round_rows(x))
