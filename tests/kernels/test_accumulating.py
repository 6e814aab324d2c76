"""Weight-gradient GEMMs that start an fp32 total, add to it, or finish it."""

import itertools

import pytest
import torch

from tests.cases import every_kernel
from tests.oracle import relative_error

pytest.importorskip("triton")

from moe_layer.kernels.gemm import runner
from moe_layer.kernels.gemm.plan import Extras, Gemm
from moe_layer.kernels.gemm.schedule import Groups

SCALE = 0.25
every_chunk = pytest.mark.parametrize("chunk", ["first", "between", "last"])


def run(target, chunk, groups, a, b, total):
    gemm = Gemm("dw", "weight_grad", groups, a, b, total, accumulate=SCALE, unset=chunk == "first")
    if chunk == "last":
        gemm = gemm._replace(
            out=torch.full_like(total, 9, dtype=a.dtype), extras=Extras(earlier=total), accumulate=None
        )
    runner.run(gemm, target.backend)
    return gemm.out


def assert_accumulates(target, chunk, widths=(72, 40), transposed=False):
    edges = (0, 0, 70, 71, 71, 150)
    a, b = (torch.randn(edges[-1], width, device=target.device, dtype=target.dtype) for width in widths)
    total = torch.randn(len(edges) - 1, *(widths[::-1] if transposed else widths), device=target.device)
    total = total.mT if transposed else total
    products = [a[start:end].double().T @ b[start:end].double() for start, end in itertools.pairwise(edges)]
    want = (1 if chunk == "last" else SCALE) * torch.stack(products) + (0 if chunk == "first" else total)
    groups = Groups.filling(torch.tensor(edges, dtype=torch.int32, device=target.device), edges[-1])
    assert relative_error(run(target, chunk, groups, a, b, total), want) < (
        target.tolerance if chunk == "last" else 1e-5
    )


@every_kernel
@every_chunk
@pytest.mark.parametrize(("widths", "transposed"), [((72, 40), False), ((128, 64), True)])
def test_empty_and_ragged_groups(target, chunk, widths, transposed):
    assert_accumulates(target, chunk, widths, transposed)


@every_kernel
@every_chunk
def test_no_rows_leave_a_total_or_make_it_zeros(target, chunk):
    rows, total = torch.empty(0, 8, device=target.device, dtype=target.dtype), torch.ones(2, 8, 8, device=target.device)
    groups = Groups.filling(torch.zeros(3, dtype=torch.int32, device=target.device), 0)
    assert run(target, chunk, groups, rows, rows, total).unique().tolist() == [0 if chunk == "first" else 1]
