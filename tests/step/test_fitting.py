"""How much a script's layers recompute, given the room on its GPU."""

import pytest
import torch

import moe_layer
from moe_layer.nn.blocks import find_blocks
from moe_layer.step import budget
from moe_layer.step.fitting import Fitting
from moe_layer.step.recompute import LEVELS, SHALLOW_DEPTH, Recompute
from tests.hf.architectures import tiny

MIB = 2**20
TOKENS, LOSS_BYTES = 4096, 4 * MIB
ROOMS = [int(1024 * MIB * 0.98**step) for step in range(300)]  # from more than any level needs to less


@pytest.fixture
def budget_with(monkeypatch):
    """Its GEMMs are deep enough for their results to be kept, so that all levels differ."""
    model = moe_layer.hf.swap(tiny("qwen3_moe", num_hidden_layers=8, hidden_size=2 * SHALLOW_DEPTH))
    blocks, hidden = find_blocks(model), torch.empty(1, TOKENS, model.config.hidden_size)
    optimizer = torch.optim.AdamW(model.parameters())

    def measured(room):
        monkeypatch.setattr(budget, "_usable_bytes", lambda _: room)
        return budget.Budget(model, blocks, hidden, compiled=True, optimizer=optimizer)

    return measured


def chosen(measured, *, by_layer=False, graphed=False):
    return measured.least_recompute(TOKENS, LOSS_BYTES, by_layer=by_layer, graphed=graphed)


def test_layers_recompute_more_as_the_room_shrinks(budget_with):
    levels = [chosen(budget_with(room)).level for room in ROOMS]
    assert levels == sorted(levels, key=LEVELS.index)
    assert set(levels) == set(LEVELS)


def test_layers_recompute_more_only_where_that_gets_them_graphs(budget_with):
    trades = 0
    for measured in map(budget_with, ROOMS):
        plain, graphed = chosen(measured), chosen(measured, graphed=True)
        is_graphed, would_be = (measured.fits_graphs(each, TOKENS, LOSS_BYTES) for each in (graphed, plain))
        assert (graphed != plain) == (is_graphed and not would_be)
        trades += graphed.amount > plain.amount
    assert trades


def test_spared_layers_leave_half_of_the_spare_memory_free(budget_with):
    """A script cannot recover from a miss. So just before a whole level would fit, about half the layers take it."""
    choices = [chosen(budget_with(room), by_layer=True) for room in ROOMS]
    assert max(each.spared_layers for each in choices if each.level == "experts") in (3, 4)


def test_the_level_rises_with_the_largest_training_pass_and_never_falls(budget_with):
    fitting, measurements = Fitting(None), []

    def level_for(tokens, room, trains=True):
        def measure():
            measurements.append(tokens)
            return budget_with(room)

        fitting.recompute = fitting.recompute_for(tokens, 0, measure, trains=trains, by_layer=False, graphed=False)
        return fitting.recompute.level

    assert level_for(TOKENS, ROOMS[0]) == "none"
    assert level_for(TOKENS // 2, 0) == level_for(8 * TOKENS, 0, trains=False) == "none"
    assert level_for(2 * TOKENS, 0) == level_for(3 * TOKENS, 10 * ROOMS[0]) == "all"
    assert measurements == [TOKENS, 2 * TOKENS, 3 * TOKENS]


def test_a_level_that_was_asked_for_stays_without_room(budget_with):
    asked = Recompute("experts")
    got = Fitting(asked).recompute_for(TOKENS, 0, lambda: budget_with(0), trains=True, by_layer=True, graphed=True)
    assert got == asked
