"""The planner works out from the settings what an offloading job keeps on the host. The engine has to agree."""

import pytest

from moe_layer.core import backends
from moe_layer.train.engines.fsdp import FSDPEngine
from moe_layer.train.errors import JobError
from moe_layer.train.planning.setup import setup_of
from tests.tiers import slow_but
from tests.train.jobs import Job

RUN = ("optimizer.offload=true", "train.precision=bf16", "train.micro_batch_size=1", "moe.backend=triton")
CASES = {
    "halves": (2, "parallel.ep=2"),
    "few micro-batches": (1, "train.global_batch_size=2"),
    "gathered experts": (2, "parallel.ep=1"),
    "fp32": (1, "train.precision=fp32"),
    "fp8": (1, "moe.fp8=true", "model.config.hidden_size=128", "moe.intermediate_size=128"),
    "no kernels": (1, "moe.backend=torch"),
    "lean": (1, "optimizer.precision=lean"),
    "a frozen layer": (1, "train.freeze=[layers.0.mlp.experts]"),
    "adapters": (2, "lora=experts_and_attention", "parallel.ep=2"),
    "adapters on gathered experts": (2, "lora=experts", "parallel.ep=1"),
    "adapters with an inexact scale": (1, "lora=experts", "lora.rank=8", "lora.alpha=24"),
    "adapters on nf4": (
        1,
        "lora=experts",
        "model.quantize=nf4",
        "model.config.hidden_size=64",
        "moe.intermediate_size=64",
    ),
}


def stopping_once_built(found):
    backends._triton_obstacle = lambda *_: None  # so that the experts are held as on a GPU
    build = FSDPEngine.__init__

    def build_and_stop(engine, source, config, world, layout):
        build(engine, source, config, world, layout)
        found.extend((setup_of(config, source, world.size).host_bytes, engine._optimizer.host_bytes()))
        raise JobError("the engine is built")

    FSDPEngine.__init__ = build_and_stop


@pytest.mark.parametrize("case", slow_but(CASES, "halves", "adapters"))
def test_the_plan_counts_the_bytes_that_the_optimizer_takes(tmp_path, case):
    ranks, *settings = CASES[case]
    outcomes = Job(tmp_path / "run", *RUN, *settings).launch(ranks=ranks, patch=stopping_once_built)
    assert all(outcome.found for outcome in outcomes), outcomes
    planned, taken = zip(*(outcome.found for outcome in outcomes), strict=True)
    assert planned[0] == sum(taken) > 0
