"""FP8 experts across ranks follow the stated arithmetic: on a GPU, on a model of one, and in the torch backend."""

import contextlib

import pytest
import torch
import torch.distributed as dist

import moe_layer
from moe_layer import MoEConfig, MoELayer, Routing
from moe_layer.core import backends
from moe_layer.parallel import local_part
from moe_layer.parallel.dispatch import chunks
from moe_layer.step.in_place import accumulating_in_place
from tests.cases import Target, assert_close, make_inputs, needs_hopper, needs_interpreter, poisoned_memory
from tests.interpreter import round_fp8_as_hardware_does
from tests.ops import fp8_oracle
from tests.ops.test_fp8 import VARIANTS, with_uneven_scales
from tests.ranks import run_ranks

RANKS, EXPERTS = 2, 4
TOKENS = 300 if torch.cuda.is_available() else 20  # of each rank
PARAMETERS = {
    "gate_up_proj": "gate_up_proj",
    "down_proj": "down_proj",
    "gate_up_bias": "gate_up_proj_bias",
    "down_bias": "down_proj_bias",
}
# The variant, the dispatch, whether gradients are added in place to master weights, and whether backward recomputes.
RUNS = [
    ("gpt-oss", "fixed", True, True),
    ("gpt-oss", "counted", True, False),
    ("gemma4", "fixed", False, False),
    ("nemotron", "fixed", True, False),
]


def sharded_layer(target, inputs, dispatch, H, I, bias=False, **options):
    config = MoEConfig(H, I, EXPERTS, 2, expert_bias=bias, fp8=True, backend=target.backend, **options)
    layer = MoELayer(config)
    for argument, name in PARAMETERS.items():
        if argument in inputs:
            getattr(layer.experts, name).data.copy_(inputs[argument].detach())
    dtype = None if target.dtype == torch.float32 else target.dtype
    return moe_layer.parallelize(layer, ep_size=RANKS, dispatch=dispatch, compute_dtype=dtype, device=target.device)


def check_run(target, variant, dispatch, in_place, recomputes):
    torch.manual_seed(0)
    inputs = with_uneven_scales(make_inputs(target, RANKS * TOKENS, E=EXPERTS, **VARIANTS[variant]))
    dy, rank = torch.randn_like(inputs["x"]), dist.get_rank()
    want, experts = (
        fp8_oracle.results(dy, **inputs),
        sharded_layer(target, inputs, dispatch, **VARIANTS[variant]).experts,
    )
    x, ids, weights = (inputs[name].detach().chunk(RANKS)[rank] for name in ("x", "expert_ids", "weights"))
    experts.recomputes = recomputes
    with accumulating_in_place(experts) if in_place else contextlib.nullcontext(), poisoned_memory():
        assert (experts.masters is not None) == (in_place and target.backend != "torch")
        y = experts(x.requires_grad_(), Routing(ids, weights.requires_grad_()))
        y.backward(dy.chunk(RANKS)[rank])

    got = {"y": y, "x": x.grad, "weights": weights.grad}
    for argument in PARAMETERS.keys() & inputs.keys():  # gradients are averaged over the ranks
        got[argument] = RANKS * local_part(getattr(experts, PARAMETERS[argument]).grad)[0]
    assert_close(got, {name: want[name].chunk(RANKS)[rank] for name in got}, 0.015)


def check_runs(target, runs):
    chunks.CHUNK_TOKENS = TOKENS // 2
    with contextlib.ExitStack() as stack:
        if (target.backend, target.device) == ("hopper", "cpu"):
            from tests.kernels import modelling

            round_fp8_as_hardware_does()
            patch = stack.enter_context(modelling.gluon_on_the_interpreter())
            patch.setattr(backends, "is_hopper", lambda _: True)
            patch.setattr(backends, "_triton_obstacle", lambda *_: None)  # counted dispatch moves FP8 as bf16 words
        for run in runs:
            check_run(target, *run)


def test_the_torch_backend():
    run_ranks(check_runs, RANKS, Target("torch", "cpu", torch.float32), RUNS)


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(run[:2]))
def test_the_kernels_on_a_model_of_the_hardware(run):
    run_ranks(check_runs, RANKS, Target("hopper", "cpu", torch.float16), [run])


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("run", RUNS, ids=lambda run: "-".join(run[:2]))
def test_the_kernels_on_nccl(run):
    run_ranks(check_runs, RANKS, Target("hopper", "cuda", torch.bfloat16), [run], device="cuda")
