"""What the interfaces have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from moe_layer.bench.lone_rank import RandomDocuments
from moe_layer.metrics.record import Record
from moe_layer.train.data.batch import IGNORED
from moe_layer.train.launch.world import World
from moe_layer.train.models.source import Source
from moe_layer.train.settings.config import Config


@dataclass(frozen=True)
class Job:
    config: Config  # with no setting left open
    source: Source
    world: World
    data: RandomDocuments
    folder: Path

    def users_model(self) -> Any:
        """As a script would load it: sharded on several ranks, and whole on one if only adapters train."""
        config, device = self.config, self.world.device
        if self.world.size == 1 and config.lora.rank is not None:
            return self.source.build(device=device).train()
        # On real ranks the fast path would choose the dispatch as the planner has.
        layout = {"ep_size": config.parallel.ep, "dispatch": config.parallel.dispatch, "device": device}
        layout["cp_size"] = config.parallel.cp_size
        compute_dtype = torch.bfloat16 if config.train.precision == "bf16" else None
        return self.source.build(compute_dtype=compute_dtype, **layout).train()

    def stock_micro_batches(self, step: int) -> list[dict[str, Tensor]]:
        """With labels that are not shifted, as transformers takes them."""
        return [
            {
                "input_ids": micro.input_ids,
                "position_ids": micro.position_ids,
                "labels": F.pad(micro.labels[:, :-1], (1, 0), value=IGNORED),
            }
            for micro in self.data.batch(step).micro_batches
        ]


class Interface(Protocol):
    model: Any

    def advance(self, steps: int, trace: Path | None = None) -> list[Record]:
        """Trains on, and returns each step's metrics. The last step is profiled into `trace`."""

    def release_graphs(self) -> None: ...

    def close(self) -> None: ...


@contextmanager
def profiled(trace: Path | None) -> Iterator[None]:
    if trace is None:
        yield
        return
    with torch.profiler.profile() as profile:
        yield
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(trace))
