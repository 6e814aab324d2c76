"""The layer × expert picture, on one fixed scale, so that steps and runs can be compared by eye."""

import numpy as np
from matplotlib import colormaps

COLOURS = "RdBu_r"
OCTAVES = 2  # from a quarter of the mean load, in blue, to four times it, in red


def octaves_from_mean(loads: list[list[int]]) -> np.ndarray:
    """log2(load / the layer's mean) as [layers, experts]; NaN where a layer has fewer experts than another."""
    grid = np.full((len(loads), max(map(len, loads))), np.nan)
    for row, load in zip(grid, loads, strict=True):
        row[: len(load)] = np.array(load) * len(load) / max(sum(load), 1)
    return np.log2(grid.clip(2.0**-OCTAVES, 2.0**OCTAVES))


def pixels(loads: list[list[int]]) -> np.ndarray:
    """RGB bytes. Drawing axes would hold up the training loop for a tenth of a second."""
    grid = octaves_from_mean(loads)
    cell = max(1, 512 // max(grid.shape))
    return colormaps[COLOURS]((grid / OCTAVES + 1) / 2, bytes=True)[..., :3].repeat(cell, 0).repeat(cell, 1)
