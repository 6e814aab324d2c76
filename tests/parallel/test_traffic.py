"""The meter in CUDA graphs, on stand-ins for their events."""

from types import SimpleNamespace

import pytest
import torch

from moe_layer.parallel.dispatch.traffic import TrafficMeter


def test_the_layers_that_are_timed_stand_for_all_in_one_graph_or_in_many(monkeypatch):
    events = []

    def event(**_):
        events.append(SimpleNamespace(record=lambda _: None, query=lambda: True, elapsed_time=lambda _: 2.0))
        return events[-1]

    monkeypatch.setattr(torch.cuda, "Event", event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    meter = TrafficMeter()
    for layers in (range(3), [3], [4], range(5, 10)):
        with meter.capturing() as graph:
            for layer in layers:
                assert meter.exposed(lambda: "rows", torch.device("cuda"), layer)() == "rows"
        graph.replays = 5
    assert len(events) == 2 * 3
    assert meter.take().exposed_seconds == pytest.approx(10 * 5 * 0.002)
