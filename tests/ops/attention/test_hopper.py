"""The Hopper kernels: on a Hopper GPU, and without one on a model of it, which checks indices, masks and barriers."""

from types import SimpleNamespace

import pytest
import torch

from moe_layer.ops.attention import softmax
from tests.cases import GPU, needs_hopper
from tests.ops.attention.cases import Case, with_any_length, with_gradients
from tests.tiers import slow_but, slow_in_the_interpreter

pytest.importorskip("triton")

from tests.kernels import gluon_model, modelling

pytestmark = [pytest.mark.gpu, needs_hopper] if GPU else []
DEVICE, DTYPE, TOLERANCE = ("cuda", torch.bfloat16, 0.01) if GPU else ("cpu", torch.float16, 0.002)
CASES = {
    "grouped": (Case(heads=(8, 1), widths=(128, 128)), [[3, 70, -18], [-2, 89]]),
    "sinks in a window": (Case(heads=(4, 2), sinks=True, window={"window": 20}), [[131, -3, 9]]),
    "capped chunks in three packs": (Case((6, 1), (24, 40), softcap=0.5, window={"chunk": 100}), [[140, 5]]),
    "latent": (Case(heads=(2, 2), widths=(192, 128)), [[270, -130, 7]]),
    "wide": (Case(heads=(4, 1), widths=(256, 256)), [[140, 20]]),
    "widest": (Case(heads=(8, 1), widths=(512, 512)), [[140, 20]]),
    "long": (Case(heads=(1, 1), widths=(128, 128)), [[700]]),
    "one token": (Case(heads=(8, 1), widths=(128, 128)), [[-1]]),
}
SINKS = CASES["sinks in a window"][0]


@pytest.fixture(autouse=True, scope="module")
def _modelled_without_a_gpu():
    if GPU:
        yield
        return
    gluon_model.live_barriers.clear()
    with modelling.gluon_on_the_interpreter() as patch:
        patch.setattr(softmax, "resolve_backend", lambda *_: "hopper")
        yield
    assert not gluon_model.live_barriers


@pytest.fixture(autouse=True)
def _nothing_falls_back(monkeypatch):
    for name in ("dense", "flex"):
        monkeypatch.setattr(softmax, name, SimpleNamespace())


@pytest.mark.parametrize(
    "name", CASES if GPU else slow_but(CASES, "grouped", "sinks in a window", "latent", "one token")
)
def test_against_the_oracle(name):
    case, rows = CASES[name]
    case.check(rows, DTYPE, TOLERANCE, DEVICE)


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow_in_the_interpreter) for name in list(CASES)[:7]])
def test_a_border_at_every_offset_of_a_tile(name):
    """Each document's error counts on its own, since one wrong row would vanish in the whole."""
    if not GPU and name != "long":
        pytest.skip("the model would take minutes")
    case, rows = CASES[name][0], [[129 if GPU else 3] * 128]
    inputs = case.inputs(rows, DTYPE, DEVICE)
    out = case.ours(case.starts(rows, DEVICE), *inputs)
    grad = torch.randn_like(out)
    got, want = with_gradients(out, inputs[:3], grad), with_gradients(case.exact(rows, *inputs), inputs[:3], grad)
    for pair in zip(got, want, strict=True):
        ours, exact = (each.double().unflatten(2, (128, -1)).movedim(2, 0).flatten(1) for each in pair)
        assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).max() < 2 * TOLERANCE


@pytest.mark.gpu
@pytest.mark.parametrize("widths", [(64, 128), (128, 64), (64, 256), (256, 64), (128, 256), (96, 80)], ids=str)
def test_unequal_widths(widths):
    Case(heads=(4, 1), widths=widths, softcap=30.0).check([[600, -3, 40]], torch.float16, 0.002, DEVICE)


@pytest.mark.parametrize(
    "case",
    [
        Case(heads=(6, 2), widths=(264, 40), sinks=True, softcap=0.5),
        pytest.param(Case(heads=(4, 1), widths=(64, 320), window={"window": 150}), marks=slow_in_the_interpreter),
        pytest.param(Case(heads=(1, 1), widths=(512, 512)), marks=slow_in_the_interpreter),
    ],
)
def test_the_widest_heads_in_chunks_of_queries_that_documents_cross(case, monkeypatch):
    """Nothing may be read of the scratch that was not written."""
    new_empty = torch.Tensor.new_empty
    monkeypatch.setattr("moe_layer.kernels.attention.wide.SCRATCH_BYTES", 0)
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *args, **options: poisoned(new_empty(*args, **options)))
    rows = [[3, 150, -7], [-130, 30]] if case.sinks and not GPU else [[3, 290, -140, 17], [-130, 128, 192]]
    case.check(rows, DTYPE, TOLERANCE, DEVICE)


def poisoned(tensor):
    return tensor.fill_(torch.nan) if tensor.is_floating_point() else tensor


def test_any_strides_give_the_same_bits():
    rows = [[30, 7]] * 2
    inputs, starts = SINKS.inputs(rows, DTYPE, DEVICE), SINKS.starts(rows, DEVICE)
    query, key, value, sinks = (each.detach() for each in inputs)
    grad = torch.ones((), dtype=DTYPE, device=DEVICE).expand(query.shape)
    want = with_gradients(SINKS.ours(starts, *inputs), inputs, grad.contiguous())

    unaligned = torch.cat([key[..., :1], key], -1)[..., 1:]
    inputs = [x.requires_grad_() for x in (query.contiguous(), unaligned, value.mT.contiguous().mT, sinks)]
    out = SINKS.ours(starts[:1].expand(2, -1), *inputs)
    assert out.transpose(1, 2).is_contiguous()
    assert all(map(torch.equal, with_gradients(out, inputs, grad), want))


def test_one_graph_serves_every_length():
    compiled = with_any_length(SINKS.ours, "inductor" if GPU else "aot_eager")
    for rows in ([[50, -14]], [[20, 3]]):
        SINKS.check(rows, DTYPE, TOLERANCE, DEVICE, wrap=lambda _: compiled)


@pytest.mark.gpu
@pytest.mark.parametrize("name", list(CASES)[:6])
def test_many_programs_repeat_bit_for_bit(name):
    case, rows = CASES[name][0], [[3000, 5, 700, 391], [1000, -96, 3000]] * 2
    inputs, starts = case.inputs(rows, DTYPE, DEVICE), case.starts(rows, DEVICE)
    out = case.ours(starts, *inputs).detach()
    grad = torch.randn_like(out) + out  # from noise alone a sink's gradient may cancel to no more than its rounding
    first, *others = (with_gradients(case.ours(starts, *inputs), inputs, grad) for _ in range(20))
    assert case.error(rows, inputs, grad, first) < TOLERANCE
    assert all(all(map(torch.equal, first, other)) for other in others)
