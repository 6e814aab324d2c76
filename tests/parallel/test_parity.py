"""Every layout and engine gives the update of one process."""

import dataclasses

import pytest
import torch

from tests.parallel.harness import ENGINES, MODES, ZERO, Case, assert_matches_oracle, needs_deepspeed, train_all
from tests.ranks import run_ranks
from tests.tiers import slow_but

UNEVEN = {
    "every token to rank 0": Case(crowd=True).but(top_k=2),
    "no token on one rank": Case(tokens=(9, 0, 4, 3)),
    "unequal token counts": Case(tokens=(1, 5, 6, 33)),
}
FROZEN = {"all trained": (), "frozen experts": (".experts.",), "frozen router": ("router",)}
FULL_STEP = Case(micro_batches=2, steps=2, max_norm=0.5)


def check(engine, ranks, runs, *, device="cpu", tolerance=1e-5):
    """`runs` maps a label to an EP size and a case. One group of ranks runs them all."""
    results = run_ranks(train_all, ranks, engine, list(runs.values()), device, device=device)
    for (label, (_, case)), by_rank in zip(runs.items(), zip(*results, strict=True), strict=True):
        assert_matches_oracle(by_rank, case, tolerance=tolerance, label=label)


def every_ep(ranks, case):
    return {f"EP {ep}": (ep, case) for ep in (1, 2, 4) if ep <= ranks}


def uneven_runs(ep):
    return {
        f"{batch}, {frozen}": (ep, dataclasses.replace(case, frozen=parts))
        for batch, case in UNEVEN.items()
        for frozen, parts in FROZEN.items()
    }


def in_modes(runs, modes=MODES):
    """At EP 1 nothing is dispatched and nothing moves, so the first mode stands for all."""
    return {
        f"{label}, {mode}": (ep, case.in_mode(mode))
        for label, (ep, case) in runs.items()
        for mode in modes[: 1 if ep == 1 else None]
    }


@pytest.mark.parametrize("ranks", slow_but([1, 2, 4], 1, 2))
@pytest.mark.parametrize("engine", ENGINES)
def test_accumulated_clipped_updates_match_at_every_ep(engine, ranks):
    check(engine, ranks, in_modes(every_ep(ranks, FULL_STEP)))


@pytest.mark.parametrize(("ranks", "ep"), [(2, 2), (4, 2), pytest.param(4, 4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("engine", ENGINES)
def test_uneven_batches_and_frozen_parts_match(engine, ranks, ep):
    check(engine, ranks, uneven_runs(ep))


@pytest.mark.parametrize(("ranks", "ep"), [(2, 2), pytest.param(4, 2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("engine", ["fsdp", ZERO[2]])
def test_uneven_batches_and_frozen_parts_match_in_the_other_modes(engine, ranks, ep):
    check(engine, ranks, in_modes(uneven_runs(ep), MODES[1:]))


@pytest.mark.parametrize("engine", ["fsdp", pytest.param("zero2", marks=[needs_deepspeed, pytest.mark.slow])])
def test_layer_variants_match(engine):
    case = Case(tokens=(5, 2, 0, 9))
    odd = case.but(num_experts=6, hidden_size=7, intermediate_size=5, activation="relu2")
    check(
        engine,
        4,
        {
            "recomputed": (2, dataclasses.replace(FULL_STEP, options={"activation_checkpointing": True})),
            "top-1, weight on the input": (4, case.but(top_k=1, pre_mul=True, score="sigmoid", transposed=True)),
            "every expert chosen": (2, case.but(top_k=8, shared_intermediate_size=0, activation="relu2")),
            "one expert a rank, split further": (2, case.but(num_experts=2, top_k=2)),
            "no even split": (2, odd),
            "fewer experts than ranks": (1, case.but(num_experts=3, top_k=2)),
            "no even split, rebalanced": (2, odd.in_mode("fixed, rebalanced")),
            "only experts trained": (2, dataclasses.replace(case, frozen=("stem", "router", "shared"))),
            "only routers trained": (2, dataclasses.replace(case, frozen=("stem", "expert"))),
            "only shared experts trained": (2, dataclasses.replace(case, frozen=("stem", "router", ".experts."))),
        },
    )


def test_ep_need_not_be_a_power_of_two():
    check("fsdp", 3, in_modes({"EP 3": (3, FULL_STEP.but(num_experts=6))}, MODES[::3]))


def test_mixed_precision_is_close_at_every_ep():
    case = Case(options={"compute_dtype": torch.bfloat16}).but(top_k=8)  # rounding cannot change the choice
    check("fsdp", 4, every_ep(4, case), tolerance=0.03)
