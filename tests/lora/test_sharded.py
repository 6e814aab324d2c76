"""LoRA in every layout and on both engines, against one process in float64."""

import pytest
import torch
import torch.distributed as dist

from moe_layer import add_lora, parallelize
from moe_layer.lora import load_adapter, save_adapter
from tests import oracle
from tests.lora.adapted import as_if_trained, merge
from tests.parallel.harness import CONFIG, ENGINES, Case, Stack, assemble, local_parts, needs_deepspeed, start
from tests.ranks import run_ranks

CASE = Case(tokens=(7, 0, 5, 9), max_norm=1e-3)
SETTINGS = {"rank": 3, "alpha": 6}
RATE = 1e3


def one_step(engine, ep_size, when, dropout, device):
    if when == "on meta":
        torch.manual_seed(0)
        with torch.device("meta"):
            model = Stack(CONFIG)
    else:
        model = CASE.model()
    if when != "after sharding":
        add_lora(model, dropout=dropout, **SETTINGS)
    runner = start(engine, model, ep_size, CASE, device)
    if when == "after sharding":
        runner.optimizer = torch.optim.SGD(add_lora(model, dropout=dropout, **SETTINGS).parameters())
    initial = local_parts(model)
    before = local_parts(as_if_trained(model))
    getattr(runner.optimizer, "refresh_fp32_params", lambda: None)()
    for group in runner.optimizer.param_groups:
        group["lr"] = RATE
    ranks, (x, target) = dist.get_world_size(), CASE.batch(0, 0, dist.get_rank())
    y = runner(x.to(device))
    runner.accumulate((y - target.to(device)).square().mean(1).sum() * ranks / sum(CASE.tokens[:ranks]))
    norm = runner.step()
    return initial, before, local_parts(model), y.detach().cpu(), norm


def all_steps(engine, runs, device):
    return [one_step(engine, *run, device) for run in runs]


def check(engine, ranks, runs, device="cpu"):
    model = add_lora(CASE.model(), **SETTINGS)
    factors = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    x, target = (torch.cat(each).double() for each in zip(*(CASE.batch(0, 0, r) for r in range(ranks)), strict=True))
    by_rank = run_ranks(all_steps, ranks, engine, runs, device, device=device)
    for run, results in zip(runs, zip(*by_rank, strict=True), strict=True):
        *states, outputs, norms = zip(*results, strict=True)
        initial, before, after = map(assemble, states)
        assert all(torch.equal(initial[name], model.get_parameter(name).double()) for name in factors), run
        assert all(torch.equal(before[name], after[name]) for name in before.keys() - factors), run

        leaves, y = [before[name].requires_grad_() for name in factors], x @ before["stem.weight"].T
        for index in range(2):
            y = y + oracle.layer(merge(before, 2, prefix=f"layers.{index}."), CONFIG, y)
        grads = torch.autograd.grad((y - target).square().mean(), leaves)
        norm = float(torch.cat([grad.flatten() for grad in grads]).norm())
        assert oracle.relative_error(torch.cat(outputs), y) < 1e-5, run
        assert norms == pytest.approx([norm] * ranks, rel=1e-5), run
        for name, grad in zip(factors, grads, strict=True):
            step = RATE * CASE.max_norm / (norm + 1e-6) * grad
            assert oracle.relative_error(before[name] - after[name], step) < 1e-5, (run, name)


@pytest.mark.parametrize("engine", ENGINES)
def test_two_ranks_match_the_oracle(engine):
    runs = [(1, "first", 0), (2, "first", 0), (2, "on meta", 1e-12)]
    check(engine, 2, runs + [(1, "after sharding", 0), (2, "after sharding", 0)] * (engine == "fsdp"))


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero2", marks=[needs_deepspeed, pytest.mark.slow])])
def test_four_ranks_with_two_copies_of_each_expert_match_the_oracle(engine):
    check(engine, 4, [(2, "on meta", 0)] + [(2, "after sharding", 0)] * (engine == "fsdp"))


@pytest.mark.gpu
def test_two_ranks_on_one_card_match_the_oracle():
    check("fsdp", 2, [(2, "on meta", 0), (2, "after sharding", 0)], "cuda:0")


def through_files(engine, ep_size, folder):
    model = add_lora(CASE.model(), **SETTINGS)
    runner = start(engine, model, ep_size)
    load_adapter(model, folder / "whole")
    save_adapter(getattr(runner, "engine", model), folder / "sharded")


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 4), pytest.param("zero1", 2, marks=needs_deepspeed)])
def test_an_adapter_passes_through_a_sharded_model_unchanged(engine, ranks, tmp_path):
    pytest.importorskip("safetensors")
    model = add_lora(CASE.model(), **SETTINGS)
    model.layers[0].experts.lora.up_a.data.normal_()
    save_adapter(as_if_trained(model), tmp_path / "whole")
    run_ranks(through_files, ranks, engine, 2, tmp_path)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("whole", "sharded")]
    assert files[0] == files[1]


def too_late(engine):
    runner = start(engine, CASE.model(), 1)
    runner(torch.ones(2, CONFIG.hidden_size))
    add_lora(runner.model)


@pytest.mark.parametrize(
    ("engine", "remedy"),
    [("fsdp", "first forward"), pytest.param("zero1", "before moe_layer.deepspeed", marks=needs_deepspeed)],
)
def test_adding_too_late_names_the_remedy(engine, remedy):
    (failure,) = run_ranks(too_late, 1, engine, check=False)
    assert failure.kind == "ValueError"
    assert remedy in failure.message


def beside_bf16(ep_size, first, compute_dtype):
    model = CASE.model().bfloat16()
    steps = (lambda: add_lora(model, 3), lambda: parallelize(model, ep_size=ep_size, compute_dtype=compute_dtype))
    for step in steps if first else reversed(steps):
        step()
    model(torch.randn(5, CONFIG.hidden_size).bfloat16()).float().square().sum().backward()
    return {(name.split(".")[3], p.grad.dtype) for name, p in model.named_parameters() if p.grad is not None}


def all_beside_bf16():
    return [
        beside_bf16(ep, first, dtype) for ep in (1, 2) for first in (True, False) for dtype in (None, torch.bfloat16)
    ]


def test_fsdp_keeps_fp32_adapters_beside_bf16_weights():
    assert run_ranks(all_beside_bf16, 2)[0] == [{("lora", torch.float32)}] * 8
