"""With its state on the host, a job's experts or adapters take 6 bytes each on the GPU, and no bit changes."""

import math

import pytest
import torch
from torch._inductor import config as inductor

from moe_layer.core import backends
from moe_layer.nn.experts import routed_experts
from moe_layer.optim import loans, members
from moe_layer.optim.pinned import move_to_host_
from moe_layer.parallel.placement import local_tensor
from moe_layer.step import Step
from moe_layer.train.engines.fsdp import FSDPEngine
from tests.interpreter import multiply_bfloat16
from tests.optim.test_adamw import moving_at_every_look
from tests.spies import before
from tests.tiers import slow_in_the_interpreter
from tests.train.jobs import Job
from tests.train.test_fast_path import GPU_MODEL

GPU = torch.cuda.is_available()
pytestmark = [pytest.mark.gpu] if GPU else []
RUN = ("train.precision=bf16", "train.micro_batch_size=1", "model.config.num_hidden_layers=1", "train.steps=4")
RUN += ("train.eval_every=3", "data.eval_sequences=1")
RUN += ("train.device=cuda", "train.seq_len=256", *GPU_MODEL) if GPU else ("train.seq_len=8",)
MOVING = ("parallel.ep=2", "parallel.dispatch=fixed", "parallel.rebalance_every=2")
KERNELS = () if GPU else ("moe.backend=triton",)


def with_untimed_tiles():
    """Inductor picks a kernel's tile by timing, and so the order of its sums. Dynamo undoes `deterministic = True`."""
    inductor.test_configs.force_filter_reduction_configs = True
    inductor.triton.autotune_pointwise = inductor.dynamic_scale_rblock = inductor.shape_padding = False


def watching(found):
    """Notes what each trained parameter of the experts takes during a step, with its gradient. Step 2 is skipped."""
    moving_at_every_look(found)
    with_untimed_tiles()
    members.PIECE_BYTES, loans._ELEMENTS_AT_A_TIME = 2**18 if GPU else 2**12, 1
    if not GPU:
        multiply_bfloat16()
        backends._triton_obstacle = lambda *_: None

    def note_bytes(step, micro_batches):
        sizes = set()
        for _, experts in routed_experts(step._model):
            for held in filter(lambda each: each.requires_grad, experts.parameters()):
                whole = getattr(held, "stands_in_for", held)
                tensors = [local_tensor(each) for each in (held, whole, whole.grad) if each is not None]
                sizes.add(sum(each.untyped_storage().nbytes() for each in tensors) // tensors[0].numel())
        found.append(sizes)

    def spoil_a_gradient(engine, lr):
        if len(found) == 2:
            local_tensor(next(each.grad for each in engine.model.parameters() if each.grad is not None)).fill_(math.nan)

    before(Step, "__call__", note_bytes)
    before(FSDPEngine, "step", spoil_a_gradient)


def with_ties(found):
    """Every weight starts midway between two bf16 numbers, where the halves and torch's cast round differently."""
    watching(found)

    def make_ties(engine):
        for parameter in () if found else engine.model.parameters():
            if parameter.requires_grad:
                local_tensor(parameter).detach().view(torch.int32).bitwise_and_(-0x10000).bitwise_or_(0x8000)

    before(FSDPEngine, "accumulating", make_ties)


CASES = {
    "nf4": (1, ("lora=experts_and_attention", "model.quantize=nf4", "train.global_batch_size=3"), ()),
    "halves": (2, (*MOVING, *KERNELS, "train.global_batch_size=6"), slow_in_the_interpreter),
    "adapters": (2, (*MOVING, "lora=experts", "train.global_batch_size=4"), pytest.mark.slow),
    "short and lean": (1, (*KERNELS, "train.global_batch_size=2", "optimizer.precision=lean"), pytest.mark.slow),
    "muon": (1, (*KERNELS, "train.global_batch_size=3", "optimizer.name=muon"), pytest.mark.slow),
}


@pytest.mark.parametrize(
    ("ranks", "settings"), [pytest.param(*case[:2], id=name, marks=case[2]) for name, case in CASES.items()]
)
def test_the_same_checkpoints_through_moves_a_skipped_step_and_a_resume(tmp_path, ranks, settings):
    plain, lent = (Job(tmp_path / name, *RUN, *settings) for name in ("plain", "lent"))
    options = {"ranks": ranks, "device": "cuda" if GPU else "cpu"}
    plain.run("optimizer.offload=false", "train.steps=5", patch=with_ties, **options)
    outcome, *_ = lent.run("optimizer.offload=true", patch=with_ties, **options)
    assert outcome.found == [{6}] * 4
    assert "eagerly" not in outcome.output
    assert "without CUDA graphs" not in outcome.output
    lent.run("optimizer.offload=true", "train.steps=5", patch=watching, **options)
    assert lent.metric("skipped") == [False, True, False, False, False]
    assert (lent.metric("loss"), lent.metric("eval_loss")[2]) == (plain.metric("loss"), plain.metric("eval_loss")[2])
    torch.testing.assert_close(lent.tensors(), plain.tensors(), rtol=0, atol=0)


@pytest.mark.gpu
def test_an_embedding_on_the_host_frees_its_memory_and_is_read_in_a_graph():
    embedding = torch.nn.Embedding(4096, 2048, device="cuda", dtype=torch.bfloat16).requires_grad_(False)
    ids = torch.randint(4096, (2, 100), device="cuda")
    want, allocated = embedding(ids), torch.cuda.memory_allocated()
    move_to_host_(embedding.weight)
    assert allocated - torch.cuda.memory_allocated() == embedding.weight.nbytes
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = embedding(ids)
    graph.replay()
    assert torch.equal(got, want)
