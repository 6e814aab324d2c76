"""Which rank gets which expert, and when a move pays."""

import itertools

import numpy as np
import pytest

from moe_layer.parallel.rebalancing.assignment import even_out, rank_imbalance


def test_the_busiest_ranks_load_is_read_through_the_table():
    load = np.array([6, 2, 3, 1])
    assert rank_imbalance(load, np.arange(4), 2) == pytest.approx(8 / 6)
    assert rank_imbalance(load, np.array([0, 2, 1, 3]), 2) == pytest.approx(9 / 6)
    assert rank_imbalance(0 * load, np.arange(4), 2) == 1


def test_a_table_comes_close_to_the_best_of_all_and_is_then_left_alone():
    generator, in_order = np.random.default_rng(0), np.arange(10)
    for _ in range(50):
        load = (1e5 * generator.lognormal(size=10)).astype(np.int64)
        halves = [sum(half) for half in itertools.combinations(load, 5)]
        best = min(max(half, load.sum() - half) for half in halves) * 2 / load.sum()
        slots = even_out(load, in_order, 2)
        assert sorted(slots) == list(range(10))
        assert rank_imbalance(load, slots, 2) <= min(best + 0.05, rank_imbalance(load, in_order, 2))
        assert even_out(load, slots, 2) is slots


def test_one_swap_is_all_that_moves_if_it_is_enough():
    load = np.full(128, 10_000)
    load[:2], load[16:18] = 50_000, 0
    load[32:] += 1_875
    assert (even_out(load, np.arange(128), 8) != np.arange(128)).sum() == 2


@pytest.mark.parametrize(
    "load",
    [[0, 0, 0, 0], [3, 2, 0, 1], [101_000, 101_000, 99_000, 99_000], [10**6, 0, 0, 0]],
    ids=["no load", "too few tokens to tell", "a gain of 1%", "one expert has it all"],
)
def test_nothing_moves_where_it_would_not_pay(load):
    slots = np.arange(4)
    assert even_out(np.array(load), slots, 2) is slots


def test_an_even_routers_noise_moves_nothing():
    generator, slots = np.random.default_rng(0), np.arange(128)
    loads = generator.multinomial(8 * 16_384, np.full(128, 1 / 128), size=50)
    assert all(even_out(load, slots, 8) is slots for load in loads)
