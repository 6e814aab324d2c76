"""`train.py`: its own loop, optimizer and metrics."""

from contextlib import ExitStack
from pathlib import Path

from moe_layer.bench.interfaces.base import Job
from moe_layer.metrics.record import Record
from moe_layer.train.engines.engine import DTYPES, build_engine
from moe_layer.train.loop import Loop
from moe_layer.train.monitor import Monitor
from moe_layer.train.monitor.metrics_file import read_metrics
from moe_layer.train.rebalancing import Rebalancer
from moe_layer.train.settings.config import changed


class Train:
    def __init__(self, job: Job, steps: int) -> None:
        config, world = job.config, job.world
        assert config.train.precision is not None
        engine = build_engine(job.source, config, world)
        self.model, self._folder, self._open = engine.model, job.folder, ExitStack()
        dtype = DTYPES[config.train.precision]
        monitor = Monitor(job.folder, self.model, steps=steps, device=world.device, dtype=dtype, group=world.control)
        Rebalancer(engine, config.parallel.rebalance_every)  # only for its tables, which every layer then reads
        self._loop = Loop(config, job.folder, world, engine, job.data, self._open.enter_context(monitor))

    def advance(self, steps: int, trace: Path | None = None) -> list[Record]:
        loop, done = self._loop, self._loop.config.train.steps
        last = done + steps
        loop.config = changed(loop.config, {"train.steps": last, "train.profile_step": None if trace is None else last})
        loop.run(done + 1)
        loop.monitor.flush()
        if trace is not None:
            (self._folder / f"trace-step-{last}.json").rename(trace)
        return list(read_metrics(self._folder / "metrics.jsonl"))[-steps:] if loop.world.rank == 0 else []

    def release_graphs(self) -> None:
        self._loop.release_graphs()

    def close(self) -> None:
        self._open.close()
