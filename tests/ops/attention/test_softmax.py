"""Outputs and gradients against float64 attention on each document alone."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.attention import flex_attention
from torch.utils.flop_counter import FlopCounterMode

from moe_layer.ops.attention import softmax
from moe_layer.ops.attention.spans import span_starts
from tests.cases import needs_interpreter
from tests.ops.attention import oracle
from tests.ops.attention.cases import Case, in_a_recomputed_layer, with_any_length, with_gradients
from tests.oracle import relative_error

RAGGED, WHOLE_BLOCKS, OTHERS = [[290, 1, 4, -5], [-7, 33, 260]], [[400, 1, 111], [128, 384]], [[512], [3, 300, 209]]


CASES = {
    "grouped": Case(widths=(128, 128)),
    "sinks in a window": Case(sinks=True, window={"window": 128}),
    "capped chunks of narrow heads": Case(heads=(3, 1), widths=(8, 12), softcap=0.5, window={"chunk": 270}),
    "latent": Case(heads=(2, 2), widths=(192, 128)),
    "wide": Case(heads=(2, 1), widths=(256, 256)),
    "widest": Case(heads=(2, 1), widths=(512, 512)),
}
SINKS = CASES["sinks in a window"]


@pytest.mark.parametrize("name", CASES)
def test_with_a_mask(name):
    CASES[name].check(RAGGED, torch.float64, 1e-12)


@pytest.mark.parametrize("name", [*list(CASES)[1:4], "widest"])
def test_flex_attention_as_traced(name, monkeypatch):
    """torch has no backward kernel for CPUs, but its definition of the operator runs on them."""
    monkeypatch.setattr(softmax, "_has_flex_kernels", lambda _: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    torch.compiler.reset()
    CASES[name].check(RAGGED, torch.float32, 1e-5, wrap=lambda function: in_a_recomputed_layer(function, "aot_eager"))


def test_one_graph_of_flex_attention_serves_every_length(monkeypatch):
    monkeypatch.setattr(softmax, "_has_flex_kernels", lambda _: True)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    compiled = with_any_length(SINKS.ours, "aot_eager")
    for rows in ([[200, 40, -144]], [[100, 28]]):
        SINKS.check(rows, torch.float32, 1e-5, wrap=lambda _: compiled)


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize("how", ["eager", "recomputed"])
def test_flex_attentions_kernels_in_the_interpreter(how):
    command = [sys.executable, "-m", "tests.ops.attention.interpreted_flex", how]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


def test_short_documents_on_a_cpu_cost_in_proportion_to_the_row():
    def operations(documents):
        rows = [[128] * documents]
        with FlopCounterMode(display=False) as counter:
            SINKS.ours(SINKS.starts(rows), *SINKS.inputs(rows, torch.float32))
        return counter.get_total_flops()

    assert operations(16) == 4 * operations(4)


def test_packed_attention_takes_positions_for_all_rows():
    rows = [[30, 1, 9]] * 2
    query, key, value, sinks = SINKS.inputs(rows, torch.float64)
    got = softmax.packed_attention(query, key, value, oracle.positions_of(rows)[0], 8, sinks)
    assert relative_error(got, oracle.attention(query, key, value, rows, scale=1 / 8, sinks=sinks, window=8)) < 1e-12


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.ones(2, 8, 4, 16)}, "q, k and v must be"),
        ({"q": torch.ones(2, 3, 8, 16)}, "kv_heads divides heads"),
        ({"position_ids": torch.arange(7)}, "position_ids must be"),
        ({"position_ids": torch.ones(2, 8)}, "position_ids must be integers"),
        ({"window": 0}, "window must be"),
        ({"softcap": 0.0}, "softcap must be"),
        ({"sinks": torch.ones(2)}, "each of the 4 heads"),
    ],
)
def test_packed_attention_names_what_is_wrong(change, message):
    key = torch.ones(2, 2, 8, 16)
    arguments = {"q": torch.ones(2, 4, 8, 16), "k": key, "v": key, "position_ids": torch.arange(8)}
    with pytest.raises(ValueError, match=message):
        softmax.packed_attention(**arguments | change)


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_dropout_drops_or_scales_each_probability(sinks, device):
    case, rows = Case(sinks=sinks), [[40, 24]]
    query, key, _, *sink = case.inputs(rows, torch.float32, device)
    one_hot = torch.eye(64, device=device).repeat(1, 2, 1, 1)
    got = case.ours(case.starts(rows, device), query, key, one_hot, *sink, dropout=0.25)
    want = case.exact(rows, query, key, one_hot, *sink)
    assert relative_error(got, want * (got != 0) / 0.75) < 1e-5
    assert float((got != 0).sum() / (want != 0).sum()) == pytest.approx(0.75, abs=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_flex_attentions_kernels(name, monkeypatch):
    monkeypatch.setattr(softmax, "_has_hopper_kernels", lambda *_: False)
    CASES[name].check(RAGGED, torch.bfloat16, 0.02, "cuda")


@pytest.mark.gpu
def test_the_kernels_in_fp32_on_any_length_and_without_gradients():
    rows = [[50, 14]]
    SINKS.check(rows, torch.float32, 1e-4, "cuda")  # torch compiles rows of under 128 tokens on their own
    SINKS.check([[150, 14]], torch.float32, 1e-4, "cuda")
    with torch._dynamo.config.patch(error_on_recompile=True):
        SINKS.check([[200, -130, 311]], torch.float32, 1e-4, "cuda")
    inputs = SINKS.inputs(rows, torch.float32, "cuda")
    with torch.no_grad():
        assert relative_error(SINKS.ours(SINKS.starts(rows, "cuda"), *inputs), SINKS.exact(rows, *inputs)) < 1e-4


@pytest.mark.gpu
def test_a_cuda_graph_of_a_compiled_layer_follows_new_documents():
    case = Case(sinks=True)
    layer, positions = in_a_recomputed_layer(case.ours), oracle.positions_of(WHOLE_BLOCKS, "cuda")
    inputs = case.inputs(WHOLE_BLOCKS, torch.bfloat16, "cuda")
    grad = torch.randn_like(inputs[0])

    def step():
        return with_gradients(layer(span_starts(positions), *inputs), inputs, grad)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    for rows in (OTHERS, WHOLE_BLOCKS):
        positions.copy_(oracle.positions_of(rows))
        graph.replay()
        assert case.error(rows, inputs, grad, results) < 0.02
