"""`parallel.rebalance_every`: when the trainer moves experts, and what its checkpoints keep of that."""

import torch
from torch import Tensor

from moe_layer.parallel.rebalancing.migration import is_in_order, move_experts, restore_order, table_of
from moe_layer.parallel.rebalancing.rebalance import checked_optimizers, rebalance, split_layers
from moe_layer.train.engines.engine import Engine
from moe_layer.train.monitor import Monitor


class Rebalancer:
    """Moves experts between ranks at intervals. Every rank makes every call.

    Make it before anything is compiled or captured, because it gives each layer the table of where its experts lie.
    That table sets the order of some sums. A save puts the experts back in order, so the tables are kept here, and a
    checkpoint holds them with the loads seen. A resumed run then goes on bit for bit.
    """

    def __init__(self, engine: Engine, every: int | None) -> None:
        self._model, self._every = engine.model, every or 0
        self._layers = split_layers(engine.model) if every else {}
        self._optimizers = checked_optimizers(self._layers, engine.optimizers())
        self._tables = self._read_tables()  # those that training uses, on the host
        for layer in self._layers.values():
            layer.state.load_seen = torch.zeros_like(table_of(layer.experts))

    def before_step(self, step: int, monitor: Monitor) -> None:
        """Looks at the loads after the first step, so that a trained router gains at once, and then at the interval."""
        if not self._layers:
            return
        with monitor.phase("rebalance"):
            for name, layer in self._layers.items():
                if is_in_order(layer.experts) and (slots := self._tables[name].tolist()) != [*range(len(slots))]:
                    move_experts(layer.experts, slots, self._optimizers)
            ended = step - 1
            if ended == 1 or (ended > 0 and ended % self._every == 0):
                monitor.rebalanced(rebalance(self._model, self._optimizers))
                self._tables = self._read_tables()

    def state(self) -> dict[str, Tensor]:
        """Puts the experts in order, and returns the live tensors that a checkpoint reads and fills in place."""
        restore_order(self._model)
        state = {}
        for name, layer in self._layers.items():
            assert layer.state.load_seen is not None
            state[f"rebalancing.{name}.slot_of_expert"] = self._tables[name]
            state[f"rebalancing.{name}.load_seen"] = layer.state.load_seen
        return state

    def _read_tables(self) -> dict[str, Tensor]:
        return {name: table_of(layer.experts).to("cpu", copy=True) for name, layer in self._layers.items()}
