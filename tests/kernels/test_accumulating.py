"""Weight-gradient GEMMs that add to an fp32 total, or start it."""

import itertools

import pytest
import torch

from tests.cases import every_kernel
from tests.oracle import relative_error

pytest.importorskip("triton")

from moe_layer.kernels.gemm import runner
from moe_layer.kernels.gemm.plan import Gemm
from moe_layer.kernels.gemm.schedule import Groups


def assert_accumulates(target, unset, widths=(72, 40), transposed=False):
    edges = (0, 0, 70, 71, 71, 150)
    a, b = (torch.randn(edges[-1], width, device=target.device, dtype=target.dtype) for width in widths)
    total = torch.randn(len(edges) - 1, *(widths[::-1] if transposed else widths), device=target.device)
    total = total.mT if transposed else total
    products = [a[start:end].double().T @ b[start:end].double() for start, end in itertools.pairwise(edges)]
    want = 0.25 * torch.stack(products) + (0 if unset else total)
    groups = Groups.filling(torch.tensor(edges, dtype=torch.int32, device=target.device), edges[-1])
    runner.run(Gemm("dw", "weight_grad", groups, a, b, total, accumulate=0.25, unset=unset), target.backend)
    assert relative_error(total, want) < 1e-5


@every_kernel
@pytest.mark.parametrize("unset", [False, True])
@pytest.mark.parametrize(("widths", "transposed"), [((72, 40), False), ((128, 64), True)])
def test_empty_and_ragged_groups(target, unset, widths, transposed):
    assert_accumulates(target, unset, widths, transposed)


@every_kernel
@pytest.mark.parametrize("unset", [False, True])
def test_no_rows_leave_a_total_or_make_it_zeros(target, unset):
    rows, total = torch.empty(0, 8, device=target.device, dtype=target.dtype), torch.ones(2, 8, 8, device=target.device)
    groups = Groups.filling(torch.zeros(3, dtype=torch.int32, device=target.device), 0)
    runner.run(Gemm("dw", "weight_grad", groups, rows, rows, total, accumulate=1.0, unset=unset), target.backend)
    assert total.unique().tolist() == [0 if unset else 1]
