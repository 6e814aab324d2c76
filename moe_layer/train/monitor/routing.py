"""Brings the layers' routing statistics to the host in one copy, and turns them into metrics."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from moe_layer.nn.balance import routing_stats
from moe_layer.train.monitor.panels import EXPERT_LOAD


def pack_routing(model: nn.Module) -> tuple[Tensor, list[int]]:
    """A float64 vector on the device, for `routing_metrics`, and each layer's number of experts."""
    layers = list(routing_stats(model).values())
    means = torch.stack([mean for layer in layers for mean in (layer.entropy, layer.load_loss, layer.z_loss)])
    dropped = torch.stack([layer.dropped for layer in layers])
    loads = torch.cat([layer.load for layer in layers])
    return torch.cat([means.double(), dropped.double(), loads.double()]), [len(layer.load) for layer in layers]


def routing_metrics(packed: np.ndarray, experts: list[int], *, with_loads: bool) -> dict[str, Any]:
    means, dropped, *loads = np.split(packed, np.cumsum([3 * len(experts), len(experts), *experts[:-1]]))
    entropy, load_loss, z_loss = means.reshape(-1, 3).T
    pairs = np.array([max(load.sum(), 1) for load in loads])
    imbalance = np.array([load.max() * len(load) for load in loads]) / pairs
    dead = np.array([np.count_nonzero(load == 0) for load in loads])
    metrics = {
        "routing/imbalance": imbalance.mean(),
        "routing/imbalance_max": imbalance.max(),
        "routing/dead_experts": dead.sum(),
        "routing/entropy": entropy.mean(),
        "routing/dropped": dropped.sum() / pairs.sum(),
        "routing/load_loss": load_loss.mean(),
        "routing/z_loss": z_loss.mean(),
        "layer_imbalance": imbalance.round(4),
        "layer_dead_experts": dead,
        "layer_entropy": entropy.round(4),
        "layer_dropped": (dropped / pairs).round(8),
    }
    record = {name: value.tolist() for name, value in metrics.items()}
    if with_loads:
        record[EXPERT_LOAD] = [load.astype(np.int64).tolist() for load in loads]
    return record
