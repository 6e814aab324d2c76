"""What only a GPU can show: real sizes, huge indices, host waits, graphs, and the number of compilations."""

import subprocess
import sys
import warnings

import pytest
import torch

from moe_layer import fused_experts
from tests import oracle
from tests.cases import (
    Target,
    assert_close,
    assert_matches_oracle,
    in_float64,
    large,
    make_inputs,
    needs_hopper,
    on_gpu,
    output_and_gradients,
)

pytestmark = pytest.mark.gpu
triton = pytest.importorskip("triton")

MODELS = {
    "qwen3": {"H": 2048, "I": 768, "E": 128, "K": 8},
    "llama4": {"H": 5120, "I": 8192, "E": 16, "K": 1, "pre_mul": True, "transposed": True},
    "gpt-oss": {"H": 2880, "I": 2880, "E": 8, "K": 4, "activation": "clamped_swiglu"}
    | dict.fromkeys(("bias", "transposed", "interleaved"), True),
}


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.cuda.empty_cache()


def step(target, inputs, dy):
    return output_and_gradients(fused_experts, inputs | {"backend": target.backend}, dy)


def assert_matches_by_expert(target, inputs, experts):
    """For weights too large for float64. Tokens must visit `experts` alone, which the oracle takes one at a time."""
    dy = torch.randn_like(inputs["x"])
    got = step(target, inputs, dy)
    stacked = [name for name in got if name not in ("y", "x", "weights")]
    totals = dict.fromkeys(("y", "x", "weights"), 0)
    for e in experts:
        alone = {name: inputs[name][e : e + 1] for name in stacked} | {"expert_ids": inputs["expert_ids"] - e}
        want = output_and_gradients(oracle.experts, in_float64(inputs | alone), dy)
        assert_close({name: got[name][e : e + 1] for name in stacked}, {n: want[n] for n in stacked}, target.tolerance)
        totals = {name: total + want[name] for name, total in totals.items()}
    assert_close(got, totals, target.tolerance)


@on_gpu
@pytest.mark.filterwarnings("error:moe_layer uses its slower")
@pytest.mark.parametrize("T", [128, 1024])
@pytest.mark.parametrize("model", [pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in MODELS])
def test_real_sizes(target, model, T):
    assert_matches_by_expert(target, make_inputs(target, T, **MODELS[model]), range(MODELS[model]["E"]))


@large
@on_gpu
def test_more_than_2_to_the_31_row_elements(target):
    T, H, K = 65_537, 4096, 9
    inputs = make_inputs(target, T, H, 64, E=K, K=K)
    dy = torch.zeros_like(inputs["x"])
    dy[-50:].normal_()
    got = step(target, inputs, dy)
    by_token = ("x", "weights", "expert_ids")
    want = output_and_gradients(oracle.experts, in_float64(inputs | {n: inputs[n][-50:] for n in by_token}), dy[-50:])
    assert_close(got | {name: got[name][-50:] for name in ("y", "x", "weights")}, want, target.tolerance)


@large
@on_gpu
def test_more_than_2_to_the_31_weight_elements(target):
    E = 27
    inputs = make_inputs(target, H=5120, I=8192, E=E, ids=torch.arange(200)[:, None] % 2 * (E - 1))
    assert inputs["gate_up_proj"][:-1].numel() > 2**31
    assert_matches_by_expert(target, inputs, [0, E - 1])


@on_gpu
def test_changing_token_counts_compile_little(target, monkeypatch):
    compiled = []
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **call: compiled.append(call["src"].name))
    inputs = make_inputs(target, 4096, 384, 128, 8, 2)  # a width that no other test has compiled
    for T in [1, 4096, *torch.randint(1, 4097, (198,)).tolist()]:
        sliced = inputs | {name: inputs[name][:T] for name in ("x", "weights", "expert_ids")}
        step(target, sliced, sliced["x"].detach())
    assert 6 <= len(compiled) <= 26


@on_gpu
@pytest.mark.parametrize("K", [1, 2])
def test_never_waits_for_the_device_and_replays_in_a_graph(target, K):
    inputs = make_inputs(target, K=K, bias=True)
    dy = torch.randn_like(inputs["x"])
    step(target, inputs, dy)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(target, inputs, dy)
    finally:
        torch.cuda.set_sync_debug_mode("default")

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = step(target, inputs, dy)
    for _ in range(3):
        inputs["expert_ids"].random_(-1, 4)
        graph.replay()
        assert_close(got, step(target, inputs, dy), 0)


@pytest.fixture
def rival():
    """Another process on the GPU, so that our kernels are pre-empted."""
    program = "import torch; x = torch.zeros(2048, 2048).cuda(); print(flush=True)\nwhile True: (x @ x)[0, 0].item()"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline()
        yield
        process.kill()


@on_gpu
def test_results_survive_preemption(target, rival):
    inputs = make_inputs(target, 16384, 2048, 768, 16, 8)
    dy = torch.randn_like(inputs["x"])
    first = step(target, inputs, dy)
    for _ in range(40):
        assert_close(step(target, inputs, dy), first, 0)


@on_gpu
def test_a_thousand_random_routings_repeat(target):
    inputs = make_inputs(target, 2048, 512, 512, 16, 4)
    dy = torch.randn_like(inputs["x"])
    differences = torch.zeros((), device="cuda")
    for number in range(1000):
        popularity = torch.rand(17, device="cuda") ** (number % 9) + 1e-9
        inputs["expert_ids"] = torch.multinomial(popularity, 2048 * 4, replacement=True).view(2048, 4)
        first, second = step(target, inputs, dy), step(target, inputs, dy)
        differences += (torch.cat([first[n].flatten() != second[n].flatten() for n in first])).any()
    assert differences == 0


@pytest.mark.parametrize(("precision", "low", "high"), [("highest", 0, 2e-6), ("high", 5e-5, 5e-3)])
def test_float32_follows_torchs_tf32_setting(precision, low, high):
    inputs = make_inputs(Target("triton", "cuda", torch.float32))
    torch.set_float32_matmul_precision(precision)
    try:
        y = fused_experts(**inputs)
    finally:
        torch.set_float32_matmul_precision("highest")
    assert low < oracle.relative_error(y, oracle.experts(**inputs)) < high


@needs_hopper
def test_odd_alignment_falls_back_and_says_so_once():
    from moe_layer.kernels.gemm.runner import report_fallback

    report_fallback.cache_clear()
    target = Target("hopper", "cuda", torch.bfloat16)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_matches_oracle(target, make_inputs(target, H=33, I=50, E=3))
    assert sum("slower portable kernels" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("kilobytes", [64, 99])
def test_tiles_for_small_cards_are_right(kilobytes, monkeypatch):
    from moe_layer.kernels.runtime import launch

    gpu = launch.gpu_of(torch.device("cuda", 0))._replace(arch=86, shared_memory=kilobytes * 1024)
    monkeypatch.setattr(launch, "_gpu", lambda device: gpu)
    target = Target("triton", "cuda", torch.bfloat16)
    assert_matches_oracle(target, make_inputs(target, 700, 512, 256))


@on_gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_on_the_tensors_card(target):
    target = target._replace(device="cuda:1")
    assert_matches_oracle(target, make_inputs(target))
    assert torch.cuda.current_device() == 0


@on_gpu
def test_products_report_their_work_to_tritons_profiler(target):
    reports = {}

    def listen(metadata):
        report = metadata.get()
        reports[report["name"]] = report

    T, H, I, E, K = 70, 128, 128, 4, 2
    inputs = make_inputs(target, T, H, I, E, K)
    triton.knobs.runtime.launch_enter_hook.add(listen)
    try:
        step(target, inputs, inputs["x"].detach())
    finally:
        triton.knobs.runtime.launch_enter_hook.remove(listen)
    assert sum(report.get("flops16", 0) for report in reports.values()) == 18 * T * K * H * I
    assert reports["moe_down"]["bytes"] == 2 * (T * K * (I + H) + E * H * I)
