"""The real kernels under expert parallelism: two ranks on one GPU over gloo, or in Triton's interpreter."""

import dataclasses
import warnings

import pytest
import torch

import moe_layer
from moe_layer import MoEConfig, Routing
from moe_layer.bench.suites.dispatch import MirrorWire
from moe_layer.parallel import dispatch_stats
from moe_layer.parallel.dispatch.all_to_all import AllToAllDispatcher
from moe_layer.parallel.dispatch.traffic import TrafficMeter
from moe_layer.step.in_place import adds_in_place
from tests.parallel.harness import ZERO, Case, assert_matches_oracle, train
from tests.ranks import run_ranks

# One shape for all runs, so that few kernels are compiled.
CONFIG = MoEConfig(64, 64, 8, 2, shared_intermediate_size=32, router_bias=True, init_std=0.1, backend="triton")
CASE = Case(tokens=(37, 150), config=CONFIG)
RUNS = {
    "accumulated and clipped": dataclasses.replace(CASE, micro_batches=2, steps=2, max_norm=0.5),
    "every token to rank 0": dataclasses.replace(CASE, crowd=True),
    "no token on one rank": dataclasses.replace(CASE, tokens=(0, 33)),
    "recomputed": dataclasses.replace(CASE, options={"activation_checkpointing": True}),
    "frozen experts": dataclasses.replace(CASE, frozen=(".experts.",)),
}
BF16 = dataclasses.replace(CASE, options={"compute_dtype": torch.bfloat16}).but(top_k=8, backend="auto")


def train_each(engine, runs, device):
    return [train(engine, ep, case, device) for ep, case, _ in runs.values()]


def check(runs, device, engine="fsdp"):
    results = run_ranks(train_each, 2, engine, runs, device, device=device)
    failures = []
    for (label, (_, case, tolerance)), by_rank in zip(runs.items(), zip(*results, strict=True), strict=True):
        try:
            print(f"{label}: error {assert_matches_oracle(by_rank, case, tolerance=tolerance, label=label):.1e}")
        except AssertionError as failure:
            failures.append(str(failure))
    assert not failures


@pytest.mark.gpu
def test_two_ranks_on_one_card_match_one_process():
    runs = {label: (2, case, 1e-5) for label, case in RUNS.items()}
    check(runs | {"EP 1": (1, CASE, 1e-5), "bf16, every expert chosen": (2, BF16, 0.03)}, "cuda:0")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ZERO)
def test_two_deepspeed_ranks_on_one_card_match_one_process(engine):
    labels = ("accumulated and clipped", "every token to rank 0", "no token on one rank")
    check({label: (2, RUNS[label], 1e-5) for label in labels}, "cuda:0", engine)


@pytest.mark.slow
def test_two_interpreted_ranks_match_one_process():
    check({label: (2, case, 1e-5) for label, case in RUNS.items()}, "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("max_rows", [None, 40])
def test_the_host_waits_once_in_forward_and_never_in_backward(max_rows):
    """On a mirror, because gloo waits for the device itself."""
    device = torch.device("cuda")
    layer = moe_layer.MoELayer(CONFIG, device=device)
    for name, stacked in list(layer.experts.named_parameters()):
        layer.experts.register_parameter(name, torch.nn.Parameter(stacked.detach()[:4]))
    layer.dispatcher = AllToAllDispatcher(CONFIG, MirrorWire(2, device), TrafficMeter(), max_rows=max_rows)
    x = torch.randn(37, 64, device=device, requires_grad=True)
    routing = Routing(torch.tensor([[0, 5]] * 37, device=device), torch.rand(37, 2, device=device, requires_grad=True))
    layer(x, routing=routing).sum().backward()  # compiles

    try:
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            y = layer(x, routing=routing)
        torch.cuda.set_sync_debug_mode("error")
        y.sum().backward()
        stats = dispatch_stats(layer)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
    assert stats.peak_rows == (max_rows or 74)
    assert stats.seconds > 0


def adds_in_place_on(backend):
    layer = moe_layer.MoELayer(dataclasses.replace(CONFIG, backend=backend))
    return adds_in_place(moe_layer.parallelize(layer, ep_size=2).experts)


@pytest.mark.parametrize(("backend", "adds"), [("hopper", True), ("torch", False)])
def test_a_named_backend_may_leave_its_dtype_to_autocast(backend, adds):
    assert run_ranks(adds_in_place_on, 2, backend) == [adds] * 2
