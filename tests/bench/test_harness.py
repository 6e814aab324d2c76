"""Contenders that misbehave, in real worker processes."""

import itertools
import os
import threading
import warnings

import pytest
import torch

from moe_layer.bench.cases import FLOOR, Case, Contender, Trial
from moe_layer.bench.harness import Settings, measure
from moe_layer.bench.warmup import _plan
from moe_layer.bench.workloads import BlockWorkload

CPU = torch.device("cpu")
FIRST, SECOND = (BlockWorkload(name, 1, 1, 1, 1, 1, dtype=torch.float32) for name in ("first", "second"))


def build(case, search):
    """Gives 2 and 3, or does what its name says from the step that its label names on."""
    name, steps = case.contender.name, itertools.count()

    def forward():
        if next(steps) >= int(case.contender.label):
            if name == "hangs":
                threading.Event().wait()
            if name == "dies":
                os._exit(7)
            if name == "raises":
                raise RuntimeError("no\ntile fits")
            if name == "warns":
                warnings.warn("took a slower path", stacklevel=1)
        return torch.tensor(2.0)

    gradient = torch.tensor({"wrong": 3.3, "nan": torch.nan}.get(name, 3.0))
    expected = {"output": torch.tensor(2.0), "d x": torch.tensor(3.0)}
    return Trial(forward, lambda _: [gradient], None if name == FLOOR else lambda: expected)


def contender(name, from_step=0, **options):
    return Contender(name, str(from_step), build, **{"parts": 0, **options})


def run(contenders, workloads=(FIRST,), timeout=60):
    cases = [Case(workload, each, CPU) for workload in workloads for each in (contender(FLOOR), *contenders)]
    batches = measure(cases, Settings(rounds=2, steps=2, jobs=2, timeout=timeout))
    return [{row.contender: row for row in rows} for rows in batches]


def test_each_contenders_trouble_is_reported_and_the_others_are_timed():
    absent = contender("absent", modules=("no_such_package.kernels",))
    names = [contender("warns", ours=True), contender("wrong"), contender("nan"), contender("raises", 3)]
    (rows,) = run([*names, contender("dies", 6), absent])
    assert {name: (row.status, *row.notes) for name, row in rows.items()} == {
        FLOOR: ("ok",),
        "warns": ("ok", "took a slower path"),
        "wrong": ("wrong", "WRONG: d x is off by 0.1"),
        "nan": ("wrong", "WRONG: d x is off by inf"),
        "raises": ("failed", "RuntimeError: no tile fits"),
        "dies": ("failed", "its process died with status 7"),
        "absent": ("unavailable", "no_such_package is not installed"),
    }
    good = rows["warns"]
    assert (len(good.rounds), good.error, good.repeatable) == (2, 0, True)
    assert good.over_floor == good.ms / rows[FLOOR].ms
    assert [name for name, row in rows.items() if row.ms is None] == ["raises", "dies", "absent"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hanging", "note"),
    [
        (contender("hangs", parts=2), "first call: no answer within 15 s"),
        (contender("hangs", 3), "no answer within 15 s"),
    ],
    ids=["compiling", "timing"],
)
def test_a_hang_costs_one_timeout(hanging, note):
    for rows in run([hanging, contender("fine")], (FIRST, SECOND), timeout=15):
        assert (rows["hangs"].status, rows["hangs"].notes) == ("failed", [note])
        assert len(rows["fine"].rounds) == 2


def test_every_part_and_every_workload_is_compiled_and_the_longest_starts_first():
    contenders = [contender("ours", parts=1, ours=True), contender("split", parts=3), contender(FLOOR)]
    jobs = _plan([Case(w, each, CPU) for w in (FIRST, SECOND) for each in contenders], False, True)
    assert [(j.cases[0].contender.name, j.cases[0].workload.name, j.search.part, j.empty_cache) for j in jobs] == [
        ("split", "first", 0, False),
        ("split", "second", 1, False),
        ("split", "first", 2, False),
        ("ours", "first", None, False),
        ("ours", "second", None, False),
        ("ours", "first", None, True),
    ]
