"""Fixed dispatch gives the update of one process, on any routing, with either of its two forms."""

import contextlib
import dataclasses

import pytest
import torch
import torch.distributed as dist

import moe_layer
from moe_layer import MoEConfig, Routing
from moe_layer.core import long_calls
from moe_layer.parallel import dispatch_stats
from moe_layer.parallel.dispatch import chunks
from moe_layer.step.in_place import accumulating_in_place
from tests import oracle
from tests.cases import poisoned_memory
from tests.parallel import harness
from tests.parallel.harness import ENGINES, Case, assert_matches_oracle, train
from tests.parallel.test_parity import FULL_STEP, check, every_ep, uneven_runs
from tests.ranks import run_ranks

FIXED = {"dispatch": "fixed"}
# One shape for all runs, so that few kernels are compiled.
CONFIG = MoEConfig(32, 32, 8, 2, shared_intermediate_size=16, router_bias=True, init_std=0.15, backend="triton")
KERNELS = Case(tokens=(9, 20, 5, 14), config=CONFIG, options=FIXED)
# The bias that crowds the tokens saturates the softmax, so its own gradient is mostly rounding error.
CROWDED = dataclasses.replace(KERNELS, crowd=True, frozen=("router.bias",))
CHUNK_TOKENS = 12


def fixed(runs):
    return {label: (ep, dataclasses.replace(case, options=case.options | FIXED)) for label, (ep, case) in runs.items()}


@pytest.mark.parametrize(("engine", "ranks"), [("fsdp", 2), ("fsdp", 4), *((e.values[0], 2) for e in ENGINES[2:3])])
def test_any_experts_match_on_even_and_uneven_batches(engine, ranks):
    recomputed = dataclasses.replace(FULL_STEP, options={"activation_checkpointing": True})
    only_experts = Case(tokens=(5, 2, 0, 9), frozen=("stem", "router", "shared"))
    runs = every_ep(ranks, FULL_STEP) | uneven_runs(2) | {"recomputed": (2, recomputed), "experts": (2, only_experts)}
    check(engine, ranks, fixed(runs))


def kernel_runs(ep):
    """Each with whether the gradients are added in place, and whether backward recomputes the up GEMM."""
    replace = dataclasses.replace
    return {
        "accumulated in place": (ep, replace(KERNELS, micro_batches=2, max_norm=0.5), True, False),
        "every token to rank 0": (ep, CROWDED, False, False),
        "recomputed, no token on one rank": (ep, replace(KERNELS, tokens=(0, 13, 3, 1)), True, True),
    }


def more_kernel_runs(ep):
    replace = dataclasses.replace
    gpt_oss = {"expert_bias": True, "transposed": True, "interleaved": True, "activation": "clamped_swiglu"}
    return {
        "one chunk": (ep, replace(CROWDED, tokens=(3, 7, 7, 2)), False, False),
        "frozen experts": (ep, replace(KERNELS, frozen=(".experts.",)), True, False),
        "frozen router": (ep, replace(KERNELS, frozen=("router",)), False, False),
        "only experts": (ep, replace(KERNELS, frozen=("stem", "router", "shared")), True, False),
        "checkpointed": (ep, replace(KERNELS, options=FIXED | {"activation_checkpointing": True}), True, False),
        "gpt-oss": (ep, CROWDED.but(**gpt_oss), True, False),
        "top-1 on the input": (ep, KERNELS.but(top_k=1, pre_mul=True, score="sigmoid"), True, True),
        "EP 1": (1, KERNELS, True, True),
    }


def train_with_kernels(runs, device):
    long_calls.MOST_TOKENS_AT_ONCE, long_calls._CHUNK_TOKENS = 15, 6  # so that longer calls have one chunk on the wire
    chunks.CHUNK_TOKENS, plain_start, results = CHUNK_TOKENS, harness.start, []
    for ep, case, in_place, recomputes in runs:
        with contextlib.ExitStack() as stack:

            def start(*arguments, in_place=in_place, recomputes=recomputes):
                runner = plain_start(*arguments)
                for layer in runner.model.layers:
                    layer.experts.recomputes = recomputes
                if in_place:
                    stack.enter_context(accumulating_in_place(runner.model))
                return runner

            harness.start = start
            stack.enter_context(poisoned_memory())
            results.append(train("fsdp", ep, case, device))
    return results


def check_kernels(ranks, runs, device="cpu", tolerance=1e-5):
    results = run_ranks(train_with_kernels, ranks, list(runs.values()), device, device=device)
    for (label, (_, case, *_)), by_rank in zip(runs.items(), zip(*results, strict=True), strict=True):
        assert_matches_oracle(by_rank, case, tolerance=tolerance, label=label)


@pytest.mark.slow
def test_the_pipeline_matches_in_the_interpreter():
    check_kernels(2, kernel_runs(2))


@pytest.mark.slow
def test_the_pipeline_matches_for_other_experts_and_layouts():
    check_kernels(2, more_kernel_runs(2))
    check_kernels(4, {"EP 4": kernel_runs(4)["every token to rank 0"], "dp 2": kernel_runs(2)["accumulated in place"]})


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_pipeline_matches_on_nccl(ranks):
    others = more_kernel_runs(2) if ranks == 2 else {"dp 2": kernel_runs(2)["accumulated in place"]}
    check_kernels(ranks, kernel_runs(ranks) | others, "cuda")


@pytest.mark.parametrize(
    ("tokens", "row_bytes", "sizes"),
    [
        (1, 8704, [1]),
        (6144, 4096, [6144]),
        (6145, 4096, [3072, 3073]),
        (16384, 8704, [5461, 5461, 5462]),
        (4096, 6 * 8192, [1024] * 4),  # all that scratch has room for
    ],
)
def test_chunks_cover_the_tokens_evenly_and_within_the_scratch(tokens, row_bytes, sizes):
    planned = chunks.plan_chunks(tokens, 8, 8, 16, row_bytes, keeps=True)
    assert [chunk.size for chunk in planned] == sizes
    assert [token for chunk in planned for token in range(tokens)[chunk.tokens]] == list(range(tokens))


def sharded_layer(config, device="cpu", **options):
    torch.manual_seed(0)
    layer = moe_layer.MoELayer(config)
    state = {name: tensor.double() for name, tensor in layer.state_dict().items()}
    return moe_layer.parallelize(layer, ep_size=dist.get_world_size(), device=device, **FIXED, **options), state


def bytes_kept(backend):
    """For the same tokens, spread over the ranks and then all sent to rank 0."""
    config, tokens, kept = dataclasses.replace(CONFIG, backend=backend, shared_intermediate_size=0), 16, []
    layer, _ = sharded_layer(config)
    weights = {parameter.to_local().untyped_storage().data_ptr() for parameter in layer.parameters()}
    for ids in (torch.arange(2 * tokens).view(-1, 2) % 8, torch.tensor([[0, 1]] * tokens)):
        saved = {}

        def note(tensor, saved=saved):
            if tensor.is_floating_point() and tensor.untyped_storage().data_ptr() not in weights:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        x = torch.randn(tokens, 32, requires_grad=True)
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            y = layer(x, routing=Routing(ids, torch.ones(tokens, 2)))
        kept.append(sum(saved.values()))
        del y
    return kept


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_what_backward_keeps_follows_the_usual_load(backend):
    tokens, pre_activation = 16 * 32 * 4, 16 * 2 * 64 * 4
    for spread, crowded in run_ranks(bytes_kept, 4, backend):
        assert tokens <= spread == crowded <= 1.5 * tokens + chunks.HEADROOM * pre_activation


def compiled_gradients(backend, tokens):
    chunks.CHUNK_TOKENS = 4
    layer, state = sharded_layer(dataclasses.replace(CONFIG, backend=backend))
    layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager", dynamic=False)
    x = torch.randn(tokens[dist.get_rank()], 32, generator=torch.Generator().manual_seed(dist.get_rank()))
    wide = x.double().requires_grad_()
    y, want = layer(x.requires_grad_()), oracle.layer(state, layer.config, wide)
    y.square().sum().backward(), want.square().sum().backward()
    return max(oracle.relative_error(y, want), oracle.relative_error(x.grad, wide.grad))


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_layer_compiles_whole(backend):
    assert max(run_ranks(compiled_gradients, 2, backend, (7, 7))) < 1e-5


def test_a_compiled_layer_refuses_uneven_batches_on_every_rank():
    for failure in run_ranks(compiled_gradients, 2, "torch", (7, 5), check=False):
        assert "as many tokens on every rank, got [7, 5]" in failure.message


def out_of_step():
    layer, _ = sharded_layer(dataclasses.replace(CONFIG, backend="torch"))
    with torch.set_grad_enabled(dist.get_rank() == 0):
        layer(torch.randn(3, 32))


def test_ranks_that_are_out_of_step_raise():
    assert all("out of step" in failure.message for failure in run_ranks(out_of_step, 2, check=False))


def test_max_rows_is_refused():
    with pytest.raises(ValueError, match='max_rows must be None with dispatch="fixed"'):
        moe_layer.parallelize(moe_layer.MoELayer(CONFIG), max_rows=4, **FIXED)


def captured_against_eager(config, compute_dtype):
    """Gradients from a CUDA graph and from Python on new routing, with any wait for the device an error."""
    chunks.CHUNK_TOKENS = 64
    torch.manual_seed(0)
    model = harness.Stack(config)
    moe_layer.parallelize(model, ep_size=2, device="cuda", compute_dtype=compute_dtype, **FIXED)
    torch.manual_seed(dist.get_rank())
    x, side, graph = torch.randn(128, config.hidden_size, device="cuda"), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def step():
        model(x).float().square().mean().backward()

    def gradients(run):
        model.zero_grad(set_to_none=False)
        run()
        return torch.cat([parameter.grad.to_local().flatten() for parameter in model.parameters()])

    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        step()
        torch.cuda.set_sync_debug_mode("error")
        step()
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        step()
    pairs = []
    with torch.cuda.stream(side):
        for crowded in (False, True):
            x.copy_(x[:1].expand_as(x).clone() if crowded else torch.randn_like(x))
            pairs.append((gradients(graph.replay).cpu(), gradients(step).cpu()))
    return pairs, dispatch_stats(model).exposed_seconds


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_captured_graph_gives_eagers_gradients_on_new_routing(ranks):
    for pairs, exposed in run_ranks(captured_against_eager, ranks, CONFIG, None, device="cuda"):
        assert exposed > 0
        assert not torch.equal(pairs[0][0], pairs[1][0])
        assert all(torch.equal(replayed, eager) and eager.isfinite().all() for replayed, eager in pairs)
