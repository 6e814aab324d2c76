"""A capture that fails is reported by its first cause. That replays are right is in test_fast_path.py."""

from contextlib import contextmanager

import pytest
import torch

from moe_layer.step.graphs import Graphs
from moe_layer.train.errors import JobError, explaining_failures


@contextmanager
def capture_that_cannot_end(*_, **__):
    try:
        yield
    finally:
        raise RuntimeError("capturing stream has unjoined work")


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        (torch.OutOfMemoryError("Tried to allocate 2 GiB"), r"out of memory\. Lower .*Tried to allocate 2 GiB"),
        (RuntimeError("not permitted"), r"could not be captured \(not permitted\): set train.cuda_graphs=false"),
    ],
)
def test_a_failed_capture_names_its_first_cause(cause, message, monkeypatch):
    for name in ("Stream", "CUDAGraph"):
        monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    monkeypatch.setattr(torch.cuda, "graph", capture_that_cannot_end)

    def run(inputs):
        raise cause

    with pytest.raises(JobError, match=message), explaining_failures():
        Graphs(torch.device("cpu"), None).replay("any", run, [])
