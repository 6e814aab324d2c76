"""Brings the layers' routing statistics to the host in one copy, and turns them into metrics."""

import numpy as np
import torch
from torch import Tensor, nn

from moe_layer.metrics.record import EXPERT_LOAD, Record
from moe_layer.nn.balance import router_states, routing_stats
from moe_layer.nn.router_state import Totals
from moe_layer.parallel.rebalancing.assignment import rank_imbalance
from moe_layer.parallel.rebalancing.rebalance import Move, split_layers

Contents = tuple[list[int], list[str]]  # the sizes of the integer parts, and the layers that have a table


class RoutingReader:
    """Finds the layers once. A step then costs the same few launches, however deep the model is."""

    def __init__(self, model: nn.Module) -> None:
        self._states, self._split = router_states(model), split_layers(model)
        self._no_tokens = {
            name: Totals(stats.load.new_zeros(len(stats.load) + 2), stats.entropy.new_zeros(3))
            for name, stats in routing_stats(model).items()
        }

    def pack(self) -> tuple[Tensor, Contents]:
        """The step that `update_balance` last ended, as a float64 vector on the device, and what lies where in it."""
        totals = [state.last_step or state.current or self._no_tokens[name] for name, state in self._states.items()]
        counts, sums = zip(*totals, strict=True)
        held = {name: layer.experts.slot_of_expert for name, layer in self._split.items()}
        tables = {name: table for name, table in held.items() if table is not None}
        packed = torch.cat([torch.cat([*counts, *tables.values()]).double(), torch.cat(sums).double()])
        return packed, ([part.shape[0] for part in (*counts, *tables.values())], [*tables])

    def metrics(self, packed: np.ndarray, contents: Contents, *, with_loads: bool) -> Record:
        sizes, with_tables = contents
        *parts, sums = np.split(packed, np.cumsum(sizes))
        parts = [part.astype(np.int64) for part in parts]
        counts, tables = parts[: len(self._states)], dict(zip(with_tables, parts[len(self._states) :], strict=True))
        loads = {name: part[:-2] for name, part in zip(self._states, counts, strict=True)}
        tokens, dropped = np.array([part[-2:] for part in counts]).T
        metrics = _routing([*loads.values()], dropped)
        if sums.any():  # a family's own router reports its choices alone
            metrics |= _scores(*(sums.reshape(-1, 3).T / tokens.clip(min=1)))
        if self._split:
            by_layer = [
                rank_imbalance(loads[name], tables.get(name, np.arange(len(loads[name]))), layer.ep_size)
                for name, layer in self._split.items()
            ]
            metrics["comm/rank_imbalance"], metrics["comm/rank_imbalance_max"] = np.mean(by_layer), np.max(by_layer)
            metrics["layer_rank_imbalance"] = np.round(by_layer, 4)
        record = {name: value.tolist() for name, value in metrics.items()}
        if with_loads:
            record[EXPERT_LOAD] = [load.tolist() for load in loads.values()]
        return record

    def move_metrics(self, moves: dict[str, Move]) -> Record:
        record: Record = {
            "rebalance/experts_moved": sum(move.experts for move in moves.values()),
            "layer_experts_moved": [moves[name].experts if name in moves else 0 for name in self._split],
        }
        if moves:
            record["rebalance/before"] = float(np.mean([move.before for move in moves.values()]))
            record["rebalance/after"] = float(np.mean([move.after for move in moves.values()]))
        return record


def _routing(loads: list[np.ndarray], dropped: np.ndarray) -> Record:
    pairs = np.array([max(load.sum(), 1) for load in loads])
    imbalance = np.array([load.max() * len(load) for load in loads]) / pairs
    dead = np.array([len(load) - np.count_nonzero(load) for load in loads])
    return {
        "routing/imbalance": imbalance.mean(),
        "routing/imbalance_max": imbalance.max(),
        "routing/dead_experts": dead.sum(),
        "routing/dropped": dropped.sum() / pairs.sum(),
        "layer_imbalance": imbalance.round(4),
        "layer_dead_experts": dead,
        "layer_dropped": (dropped / pairs).round(8),
    }


def _scores(load_loss: np.ndarray, z_loss: np.ndarray, entropy: np.ndarray) -> Record:
    return {
        "routing/entropy": entropy.mean(),
        "routing/load_loss": load_loss.mean(),
        "routing/z_loss": z_loss.mean(),
        "layer_entropy": entropy.round(4),
    }
