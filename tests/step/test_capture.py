"""A capture that fails is reported by its first cause."""

from types import SimpleNamespace

import pytest
import torch

from moe_layer.step.capture import GraphPool
from moe_layer.step.reporting import StepError


def cannot_end():
    raise RuntimeError("capturing stream has unjoined work")


@pytest.mark.parametrize(
    ("cause", "kind", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), torch.OutOfMemoryError, "Tried to allocate 2 GiB"),
        (RuntimeError("not permitted"), StepError, r"could not be captured \(not permitted\): set cuda_graphs=False"),
    ],
)
def test_a_failed_capture_names_its_first_cause(cause, kind, message, monkeypatch):
    graph = SimpleNamespace(capture_begin=lambda *_, **__: None, capture_end=cannot_end)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    monkeypatch.setattr("moe_layer.step.capture.capture_stream", lambda _: None)

    def run():
        raise cause

    with pytest.raises(kind, match=message):
        GraphPool(None).capture(run)


@pytest.mark.gpu
def test_a_buffer_that_is_made_among_captures_is_not_zeroed_after_its_first_use():
    ones = torch.ones(8, device="cuda")
    for _ in range(2):  # the first time, loading the kernels waits for the GPU
        with GraphPool(ones.device).growing():
            buffer = torch.empty_like(ones)
            torch.cuda._sleep(10**8)  # as on a GPU that other processes keep busy
            buffer.zero_()
        buffer.copy_(ones)
        torch.cuda.synchronize()
        assert buffer.equal(ones)
