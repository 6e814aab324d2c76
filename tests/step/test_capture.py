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

    def run():
        raise cause

    with pytest.raises(kind, match=message):
        GraphPool(None).capture(run)
