"""Every document of a packed sequence gets the output and the gradients that it gets alone."""

import pytest
import torch

from tests.cases import needs_interpreter
from tests.kernels.test_compiling import compiled_kernels
from tests.ops.recurrent import cases
from tests.tiers import slow_but

pytest.importorskip("triton")
# Two sequences of 200: borders at, before and after a chunk's edge, and a document through a whole chunk.
LENGTHS = [1, 63, 2, 134, 65, 3, 59, 1, 72]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 1.5e-2}


def assert_like_documents_alone(make, lengths, rows, dtype, device, backend):
    positions = cases.positions_of(lengths, rows, device)
    case = make(positions.shape, dtype, device)
    got, dout = cases.results(case, positions, backend=backend)
    errors = cases.worst_errors(got, cases.expected(case, lengths, dout), lengths)
    assert max(errors.values()) < TOLERANCE[dtype], errors


@pytest.mark.parametrize("kind", cases.SMALL)
def test_the_torch_twins(kind):
    assert_like_documents_alone(cases.SMALL[kind], LENGTHS, 2, torch.float64, "cpu", "torch")


@needs_interpreter
@pytest.mark.parametrize("kind", slow_but(list(cases.SMALL), "delta", "convolution"))
def test_the_kernels_in_the_interpreter(kind):
    assert_like_documents_alone(cases.SMALL[kind], LENGTHS, 2, torch.float32, "cpu", "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", cases.TRUE_SIZES)
def test_at_published_sizes_in_bf16(kind):
    assert_like_documents_alone(cases.TRUE_SIZES[kind], [1, 63, 64, 65, 4096], 1, torch.bfloat16, "cuda", "auto")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*((kind, torch.bfloat16) for kind in cases.SMALL), ("delta", torch.float16), ("delta", torch.float32)],
)
def test_at_other_sizes_on_a_gpu(kind, dtype):
    assert_like_documents_alone(cases.SMALL[kind], LENGTHS, 2, dtype, "cuda", "auto")


@pytest.mark.parametrize("kind", ["delta", "kda", "mamba", "convolution"])
def test_no_bit_of_a_document_depends_on_its_neighbours(kind):
    device, dtype = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
    positions, own = cases.positions_of([9, 70, 11], 1, device), slice(9, 79)
    first, second = (cases.SMALL[kind](positions.shape, dtype, device) for _ in range(2))
    for name, tensor in second.per_token.items():
        tensor[:, own] = first.per_token[name][:, own]
    got, dout = cases.results(first, positions)
    other, _ = cases.results(second._replace(shared=first.shared), positions, dout)
    assert all(got[name][:, own].equal(other[name][:, own]) for name in ("out", *first.per_token))


def test_inputs_that_do_not_fit_are_named():
    positions = cases.positions_of([8], 1, "cpu")
    with pytest.raises(ValueError, match="heads that divide"):
        cases.results(cases.delta_rule((1, 8), torch.float32, "cpu", key_heads=2, heads=3), positions)
    with pytest.raises(ValueError, match="position_ids must be of shape"):
        cases.results(cases.convolution((2, 4), torch.float32, "cpu"), positions)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["sm_86", "gfx942"])
def test_the_kernels_compile_and_fit(gpu):
    assert len(compiled_kernels(gpu, "recurrent_cases")) == 10
