"""Which rank should hold which expert. A function of the loads alone, so every rank comes to the same answer.

A table, `slots`, gives each expert's row in the stacked parameters. Rank r holds the r-th equal run of rows.
"""

import math

import numpy as np

_LEAST_GAIN = 0.03  # of the mean load; less than that would not repay the move
_EVEN_ENOUGH = 0.01  # of the mean load


def rank_loads(load: np.ndarray, slots: np.ndarray, ranks: int) -> np.ndarray:
    return np.bincount(slots // (len(slots) // ranks), weights=load, minlength=ranks)


def rank_imbalance(load: np.ndarray, slots: np.ndarray, ranks: int) -> float:
    """The busiest rank's load over the mean, or 1 if there is no load."""
    return float(rank_loads(load, slots, ranks).max() * ranks / load.sum()) if load.any() else 1.0


def even_out(load: np.ndarray, slots: np.ndarray, ranks: int) -> np.ndarray:
    """A better table that differs from `slots` in few places, or `slots` itself if moving would not pay."""
    load, mean = load.astype(np.float64), load.sum() / ranks
    tables = [slots]
    while rank_imbalance(load, tables[-1], ranks) > 1 + _EVEN_ENOUGH and (pair := _best_swap(load, tables[-1], ranks)):
        tables.append(tables[-1].copy())
        tables[-1][pair] = tables[-1][pair[::-1]]
    busiest = [rank_loads(load, table, ranks).max() for table in tables]
    chance = 2 * math.sqrt(mean)  # two standard deviations of a rank's load under an even router
    if busiest[0] - busiest[-1] <= max(_LEAST_GAIN * mean, chance):
        return slots
    return tables[busiest.index(busiest[-1])]  # later swaps do nothing for the busiest rank


def _best_swap(load: np.ndarray, slots: np.ndarray, ranks: int) -> list[int] | None:
    """The two experts whose exchange most lowers the sum of the ranks' squared loads. It never raises the largest."""
    of_its_rank = rank_loads(load, slots, ranks)[slots // (len(slots) // ranks)]
    shifted, gap = (values[:, None] - values for values in (load, of_its_rank))
    gain = shifted * (gap - shifted)
    return list(divmod(int(gain.argmax()), len(load))) if gain.max() > 0 else None
