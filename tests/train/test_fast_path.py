"""Compiled layers, CUDA graphs, recomputation, fixed dispatch and moving experts change a job's speed alone."""

import functools

import pytest
import torch

from moe_layer.parallel.rebalancing import assignment
from moe_layer.step.pass_graphs import PassGraphs
from moe_layer.train.monitor.panels import SECTIONS
from tests.spies import before
from tests.train.jobs import Job

EAGER = ("train.compile=false", "train.cuda_graphs=false", "train.recompute=none", "train.reduce_once=false")
RUN = ("train.steps=5", "train.eval_every=3", "train.micro_batch_size=1", "model.config.num_hidden_layers=2")
FIXED = ("parallel.ep=2", "parallel.dispatch=fixed")
COMPARED = ("loss", "grad_norm", "eval_loss")
# Wide enough for the Hopper kernels.
GPU_MODEL = (
    "model.config.hidden_size=128",
    "model.config.head_dim=32",
    "moe.intermediate_size=128",
    "moe.num_experts=8",
)
GPU_RUN = (
    *RUN,
    "train.device=cuda",
    "train.seq_len=256",
    "train.steps=7",
    "train.eval_every=4",
    "train.global_batch_size=6",
)


def without_inductor(found):
    """Which takes a minute on a CPU. The graphs are traced and partitioned all the same."""
    torch.compile = functools.partial(torch.compile, backend="aot_eager")


def assert_follows(job, reference, tolerance, norm_tolerance=None):
    for name in COMPARED:
        got, want = ([value or 0 for value in each.metric(name)] for each in (job, reference))
        assert any(want)
        allowed = norm_tolerance if norm_tolerance and name == "grad_norm" else tolerance
        assert got == pytest.approx(want, rel=allowed), name


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("eager") / "run", *RUN, *EAGER, "moe=load_loss")
    job.run(ranks=2)
    return job


@pytest.mark.parametrize("recompute", ["experts", "most", "all"])
def test_eager_layers_recompute_to_the_same_losses(tmp_path, eager, recompute):
    job = Job(tmp_path / "run", *RUN, "moe=load_loss", f"train.recompute={recompute}", *FIXED, "train.reduce_once=true")
    job.run(ranks=2)
    assert_follows(job, eager, 1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        ("train.recompute=most", "train.spared_layers=1", *FIXED),
        pytest.param(("train.recompute=experts", *FIXED), marks=pytest.mark.slow),
        pytest.param(("train.recompute=all", "train.reduce_once=true"), marks=pytest.mark.slow),
        pytest.param(("train.recompute=none", *FIXED), marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_layers_compile_whole_and_give_the_same_losses(tmp_path, eager, settings):
    job = Job(tmp_path / "run", *RUN, "moe=load_loss", "train.compile=true", *settings)
    assert "eagerly" not in job.run(ranks=2, patch=without_inductor)[0].output
    assert_follows(job, eager, 1e-5)


@pytest.mark.slow
def test_layers_compile_whole_when_their_experts_are_sharded_too(tmp_path):
    eager, job = (Job(tmp_path / name, *RUN, "train.steps=3", *FIXED) for name in ("eager", "compiled"))
    eager.run(ranks=4)
    assert "eagerly" not in job.run("train.compile=true", ranks=4, patch=without_inductor)[0].output
    assert_follows(job, eager, 1e-5)


def with_a_graph_break(found):
    from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeRMSNorm

    without_inductor(found)
    before(Qwen3MoeRMSNorm, "forward", lambda *_: torch._dynamo.graph_break())


def test_what_cannot_be_compiled_or_captured_says_so_once_and_trains_alike(tmp_path, eager):
    job = Job(tmp_path / "run", *RUN, "moe=load_loss", "train.compile=true", "train.cuda_graphs=true")
    output = job.run(ranks=2, patch=with_a_graph_break)[0].output
    assert output.count("does not compile whole") == output.count("without CUDA graphs: they need a GPU") == 1
    assert_follows(job, eager, 1e-5)


def always_moving(found):
    assignment._LEAST_GAIN = 0


def test_a_job_that_moves_experts_trains_alike_and_resumes_bit_for_bit(tmp_path):
    settings = (*RUN, "moe.num_experts=8", "parallel.ep=2")
    still, moving, resumed = (Job(tmp_path / name, *settings) for name in ("still", "moving", "resumed"))
    still.run(ranks=2)
    moving.run("parallel.rebalance_every=2", ranks=2, patch=always_moving)
    for steps in (2, 5):
        resumed.run("parallel.rebalance_every=2", f"train.steps={steps}", ranks=2, patch=always_moving)
    for panel in SECTIONS["Balance of the ranks"]:
        assert all(any(moving.metric(name)) for name in panel.metrics), panel.title
    assert_follows(moving, still, 1e-5)
    torch.testing.assert_close(moving.weights(), still.weights(), rtol=0, atol=1e-4)
    torch.testing.assert_close(resumed.tensors(), moving.tensors(), rtol=0, atol=0)


def counting_replays(found):
    always_moving(found)
    before(PassGraphs, "replay", lambda *_: found.append("replay"))


FOUR_RANKS = ("parallel.ep=2", "train.global_batch_size=8", "train.reduce_once=false")
GPU_CASES = {
    "one rank": (1, ("moe=load_loss",), [1e-2]),
    "one rank in fp32": (1, ("train.precision=fp32", "moe=loss_free", "train.recompute=most"), [2e-4]),
    "two ranks": (2, ("parallel.ep=2", "moe=load_loss", "train.recompute=experts"), [1e-2]),
    "two ranks in fp32, moving": (2, ("parallel.ep=2", "train.precision=fp32", "parallel.rebalance_every=2"), [2e-4]),
    "four ranks": (4, FOUR_RANKS, [1e-2, 3e-2]),  # bf16's rounding alone moves single steps' norms by about 2%
    "four ranks in fp32": (4, (*FOUR_RANKS, "train.precision=fp32"), [2e-4]),
    "LoRA": (2, ("parallel.ep=2", "lora=experts_and_attention"), [1e-2]),
    "NF4": (1, ("lora=experts", "model.quantize=nf4"), [1e-2]),
    "FP8": (2, ("parallel.ep=2", "moe.fp8=true"), [3e-2]),
}


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "settings", "tolerances"), GPU_CASES.values(), ids=GPU_CASES)
def test_the_fast_path_follows_the_eager_one_through_an_evaluation_and_a_resume(tmp_path, ranks, settings, tolerances):
    eager, fast = (Job(tmp_path / name, *GPU_RUN, *settings, model=GPU_MODEL) for name in ("eager", "fast"))
    fast.run("train.steps=4", ranks=ranks, device="cuda")
    outcome, *_ = fast.run(ranks=ranks, device="cuda", patch=counting_replays)
    assert "eagerly" not in outcome.output, outcome.output
    assert outcome.found, outcome.output
    eager.run(*EAGER, "parallel.dispatch=counted", "parallel.rebalance_every=0", ranks=ranks, device="cuda")
    assert_follows(fast, eager, *tolerances)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "settings", "tolerances"), GPU_CASES.values(), ids=GPU_CASES)
def test_the_same_jobs_are_traced_whole_on_a_cpu(tmp_path, ranks, settings, tolerances):
    settings = (*GPU_RUN, "train.device=cpu", "train.seq_len=64", "train.precision=bf16", *settings)
    eager, fast = (Job(tmp_path / name, *settings, model=GPU_MODEL) for name in ("eager", "fast"))
    for steps in (4, 7):
        traced = ("train.compile=true", "parallel.dispatch=fixed", f"train.steps={steps}")
        output = fast.run(*traced, ranks=ranks, patch=without_inductor)[0].output
        assert "eagerly" not in output, output
    eager.run(*EAGER, "parallel.dispatch=counted", "parallel.rebalance_every=0", ranks=ranks)
    assert_follows(fast, eager, *tolerances)
