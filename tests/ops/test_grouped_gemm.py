"""`grouped_gemm`, `permute` and `unpermute` against loops over rows."""

import itertools

import pytest
import torch

from moe_layer import grouped_gemm, permute, unpermute
from tests.cases import GPU, assert_close, every_backend, in_float64, on_gpu, output_and_gradients, poisoned_memory


def naive_grouped_gemm(x, weight, offsets, gather=None, scatter=None):
    rows = len(x if gather is None else gather)
    out = [x.new_zeros(weight.shape[1]) + 0 * (x[:0].sum() + weight.sum())] * rows
    for expert, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        for row in range(start, end):
            source = row if gather is None else int(gather[row])
            destination = row if scatter is None else int(scatter[row])
            if 0 <= source < len(x) and 0 <= destination < rows:
                out[destination] = weight[expert] @ x[source]
    return torch.stack(out)


def make_inputs(target, offsets, rows=150, sources=None, transposed=False):
    def random(*shape):
        return torch.randn(shape, device=target.device, dtype=target.dtype)

    weight = random(len(offsets) - 1, 72, 40).mT if transposed else random(len(offsets) - 1, 40, 72)
    return {
        "x": random(sources or rows, 72).requires_grad_(),
        "weight": weight.requires_grad_(),
        "offsets": torch.tensor(offsets, device=target.device),
    }


def assert_matches(target, inputs, function=grouped_gemm, **right):
    dy = torch.randn(len(inputs.get("gather", inputs["x"])), 40, device=target.device, dtype=target.dtype)
    with poisoned_memory():
        got = output_and_gradients(function, inputs | {"backend": target.backend}, dy)
    assert_close(got, output_and_gradients(naive_grouped_gemm, in_float64(inputs | right), dy), target.tolerance)


@every_backend
@pytest.mark.parametrize(
    ("gather", "scatter", "transposed"),
    [(False, False, False), (True, False, True), (False, True, True), (True, True, False)],
)
def test_matches_a_loop_over_rows(target, gather, scatter, transposed):
    inputs = make_inputs(target, [3, 3, 70, 71, 71, 140], sources=33 if gather else None, transposed=transposed)
    if gather:
        inputs["gather"] = torch.randint(33, (150,), device=target.device)
    if scatter:
        inputs["scatter"] = torch.randperm(150, device=target.device, dtype=torch.int32)
    assert_matches(target, inputs)


@every_backend
def test_indices_out_of_range_read_zeros_and_write_nothing(target):
    inputs = make_inputs(target, [0, 30, 30, 100, 120, 150], sources=33)
    inputs["gather"], inputs["scatter"] = torch.randint(33, (150,)), torch.randperm(150)
    inputs["gather"][:4] = inputs["scatter"][-4:] = torch.tensor([-1, 150, 2**32 + 1, -(2**40)])
    assert_matches(target, {name: value.to(target.device) for name, value in inputs.items()})


@on_gpu
def test_wild_offsets_are_clamped_on_a_gpu(target):
    inputs = make_inputs(target, [-9, 50, 20, 90, 2**40, 7])
    assert_matches(target, inputs, offsets=torch.tensor([0, 50, 50, 90, 150, 150]))


@pytest.mark.parametrize("offsets", [[0, 5, 3, 8], [-1, 2, 4, 8], [0, 2, 4, 9]])
def test_wild_offsets_raise_on_the_cpu(offsets):
    with pytest.raises(ValueError, match=r"offsets must be non-decreasing and within \[0, 8\]"):
        grouped_gemm(torch.ones(8, 2), torch.ones(3, 2, 2), torch.tensor(offsets))


@every_backend
def test_compiles_whole(target):
    torch.compiler.reset()
    inputs = make_inputs(target, [3, 3, 70, 71, 71, 140], sources=33)
    inputs |= {"gather": torch.randint(33, (150,)).to(target.device), "scatter": torch.randperm(150).to(target.device)}
    assert_matches(target, inputs, torch.compile(grouped_gemm, fullgraph=True, backend="aot_eager"))


@every_backend
def test_no_rows(target):
    inputs = make_inputs(target, [0, 0, 0], rows=0)
    got = output_and_gradients(grouped_gemm, inputs | {"backend": target.backend}, inputs["x"][:, :40])
    assert got["y"].shape == (0, 40)
    assert not got["weight"].any()


@every_backend
@pytest.mark.parametrize(
    ("T", "K", "E"), [(1, 1, 1), (77, 3, 5), (300, 2, 130), (300, 2, 2000), (0, 2, 3), (33_000, 2, 3)]
)
def test_permute_is_a_stable_sort(target, T, K, E, monkeypatch):
    if target.device == "cpu":
        monkeypatch.setattr("moe_layer.kernels.sort._MAX_CHUNKS", 3)  # chunks of several blocks, at a small size
        T = min(T, 300)
    ids = torch.randint(-1, E + 1, (T, K))
    x = torch.randn(T, 2, dtype=target.dtype)
    with poisoned_memory():
        rows, permutation = permute(x.to(target.device), ids.to(target.device), E, backend=target.backend)

    flat = ids.flatten().tolist()
    pairs = sorted((pair for pair, expert in enumerate(flat) if 0 <= expert < E), key=flat.__getitem__)
    row_of = {pair: row for row, pair in enumerate(pairs)}
    assert permutation.pair_of_row.tolist() == pairs + [-1] * (T * K - len(pairs))
    assert permutation.row_of_pair.flatten().tolist() == [row_of.get(pair, -1) for pair in range(T * K)]
    assert permutation.offsets.tolist() == [int(((ids >= 0) & (ids < e)).sum()) for e in range(E + 1)]
    assert torch.equal(rows[: len(pairs)].cpu(), x[[pair // K for pair in pairs]])
    assert not rows[len(pairs) :].any()


@every_backend
@pytest.mark.parametrize("weighted", [False, True])
def test_permute_and_unpermute_gradients(target, weighted):
    ids = torch.randint(-1, 4, (21, 3), device=target.device)
    inputs = {"x": torch.randn(21, 520, device=target.device, dtype=target.dtype, requires_grad=True)}
    if weighted:
        inputs["weights"] = torch.rand(21, 3, device=target.device, dtype=target.dtype, requires_grad=True)

    def ours(x, weights=None):
        rows, permutation = permute(x, ids, 4, backend=target.backend)
        return unpermute(rows * rows, permutation, weights=weights, backend=target.backend)

    def naive(x, weights=1):
        return x * x * ((ids >= 0) * weights).sum(1, keepdim=True)

    dy = torch.randn_like(inputs["x"])
    assert_close(
        output_and_gradients(ours, inputs, dy), output_and_gradients(naive, in_float64(inputs), dy), target.tolerance
    )


def test_the_hopper_backend_permutes_fp32_too():
    """Counted dispatch sums the routing weights' gradients with its layer's backend."""
    device = "cuda" if GPU else "cpu"
    x, ids = torch.randn(21, 2, device=device), torch.randint(-1, 4, (21, 3), device=device)
    got = unpermute(*permute(x, ids, 4, backend="hopper"), backend="hopper")
    torch.testing.assert_close(got, x * (ids >= 0).sum(1, keepdim=True))
